"""A table in a Parquet file, or in a directory of files whose column types may differ."""

__lazy_modules__ = ["pyarrow.dataset"]

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset
import pyarrow.parquet

from thinrank.core.errors import InputError
from thinrank.io.parsing import check_declared_size, convert_parse_errors
from thinrank.io.tabular.cells import Column
from thinrank.io.tabular.header_detection import SAMPLE_ROW_COUNT
from thinrank.io.tabular.options import ParseOptions
from thinrank.io.tabular.table_source import Fills, TableSource, check_column_count

PARQUET_SUFFIXES = ".parquet", ".pq"
_ABSENT_FROM = b"thinrank: absent from"  # In a field's metadata: a file without that column.
_VIEW_TYPES = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def is_parquet(path: Path) -> bool:
    """Return whether `path` is a Parquet file, or a directory with some."""
    is_file = path.suffix.lower() in PARQUET_SUFFIXES
    return is_file or (path.is_dir() and any(path.rglob("*.parquet")))


def _get_natural_sort_key(fragment: Any) -> list[Any]:
    """Sort part 10 after part 9."""
    parts = re.split(r"(\d+)", fragment.path)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _unify_types(types: set[Any]) -> Any:
    plain = (each.value_type if pa.types.is_dictionary(each) else each for each in types)
    try:
        schemas = [pa.schema({"": each}) for each in plain]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except (pa.ArrowTypeError, pa.ArrowInvalid):  # Numbers in one file and text in another.
        return pa.string()


def _unify_schemas(fragments: list[Any]) -> Any:
    types = {
        fragment.path: {field.name: field.type for field in fragment.physical_schema}
        for fragment in fragments
    }
    fields = []
    for name in dict.fromkeys(name for own in types.values() for name in own):
        absent = [path for path, own in types.items() if name not in own]
        data_type = _unify_types({own[name] for own in types.values() if name in own})
        metadata = {_ABSENT_FROM: absent[0]} if absent else None
        fields.append(pa.field(name, data_type, metadata=metadata))
    return pa.schema(fields)


def open_dataset(path: Path) -> Any:
    """Return Arrow's dataset for a file or a directory, without reading any rows."""
    with convert_parse_errors(path, "a Parquet file"):
        dataset = pyarrow.dataset.dataset(path.absolute(), format="parquet", partitioning="hive")
        fragments = [each for each in dataset.get_fragments() if each.metadata.num_rows]
        if len(dataset.files) < 2 or not fragments:
            return dataset
        fragments.sort(key=_get_natural_sort_key)
        schema, first = _unify_schemas(fragments), next(dataset.get_fragments()).physical_schema
        for field in dataset.schema:
            if field.name not in (*first.names, *schema.names):  # It is in the directory names.
                schema = schema.append(field)
        return pyarrow.dataset.FileSystemDataset(
            fragments, schema, dataset.format, dataset.filesystem
        )


def _validate_column(name: str, column: Column) -> Column:
    """Return `column` with nothing that Arrow's kernels or pandas fail on, or raise ValueError."""
    column.validate(full=True)
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        try:
            naive = column
            if getattr(column.type, "tz", None):  # The last day is in range only in UTC.
                pa.scalar(0, column.type).as_py()
                naive = column.cast(pa.timestamp(column.type.unit))
            pc.min_max(naive).as_py()
        except (OverflowError, ValueError):
            raise ValueError(
                f"column {name!r} has an unknown time zone or a year outside 1 to 9999"
            ) from None
    return column.cast(_VIEW_TYPES[column.type]) if column.type in _VIEW_TYPES else column


class ParquetTable(TableSource):
    """A `TableSource` that reads only the columns that are asked for."""

    def __init__(self, dataset: Any, name: str, options: ParseOptions) -> None:
        super().__init__(name, dataset.schema.names, options)
        check_column_count(name, len(self.labels))
        self._dataset = dataset
        with convert_parse_errors(name, "a Parquet file"):
            self._pandas_metadata = metadata = dataset.schema.pandas_metadata or {}
            self._pandas_columns = {
                column.get("field_name"): column for column in metadata.get("columns", ())
            }
            index_names = metadata.get("index_columns", ())
        self.index_columns = [i for i, label in enumerate(self.labels) if label in index_names]

    def read_columns(self, indices: Sequence[int], row_count: int | None = None) -> list[Column]:
        """Read whole columns, or their first `row_count` rows."""
        names = [self.labels[index] for index in indices]
        for field in map(self._dataset.schema.field, indices):
            if path := (field.metadata or {}).get(_ABSENT_FROM):
                raise InputError(
                    f"{path.decode()} lacks the column {field.name!r}, which other files have."
                )
        with convert_parse_errors(self.name, "a Parquet file"):
            check_declared_size(self.name, (self._dataset.count_rows(), len(names)), "float32")
            scanner = self._dataset.scanner(columns=names)
            table = scanner.to_table() if row_count is None else scanner.head(row_count)
            columns = [*map(_validate_column, names, table.columns)]
        # Parquet restores only text as a dictionary, so other categories look like measurements.
        return [
            pc.dictionary_encode(column)
            if self._pandas_columns.get(name, {}).get("pandas_type") == "categorical"
            else column
            for name, column in zip(names, columns, strict=True)
        ]

    def read_head(self, indices: Sequence[int]) -> list[Column]:
        """Read only the start of the first row group."""
        return self.read_columns(indices, SAMPLE_ROW_COUNT)

    def locate_cell(self, row: int, column: int) -> tuple[str, Any]:
        """Return the row, from 1."""
        return f"row {row + 1}", self.read_columns([column])[0][row].as_py()

    def write_patched(self, file: BinaryIO, fills: Fills) -> None:
        """Keep the schema and its metadata, except that a filled integer column becomes float64."""
        table = self._dataset.to_table()
        for fill_index, index in enumerate(fills.column_indices.tolist()):
            if fills.fill_mask[:, fill_index].any():
                field = table.field(index)
                column = fills.merge_column(fill_index, table.column(index))
                table = table.set_column(index, field.with_type(column.type), column)
                if column.type != field.type and field.name in self._pandas_columns:
                    # pandas would otherwise cast the column back.
                    restored = {"pandas_type": "float64", "numpy_type": "float64", "metadata": None}
                    self._pandas_columns[field.name].update(restored)
        if self._pandas_metadata:
            metadata = table.schema.metadata | {b"pandas": json.dumps(self._pandas_metadata)}
            table = table.replace_schema_metadata(metadata)
        pyarrow.parquet.write_table(table, file)
