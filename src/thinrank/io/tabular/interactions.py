"""Rows of user, item, rating and time, parsed and validated chunk by chunk."""

import dataclasses
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thinrank.core.arrays import BoolArray, FloatArray
from thinrank.core.errors import InputError
from thinrank.core.threads import run_parallel
from thinrank.io.tabular.cells import (
    CellError,
    Column,
    combine_chunks,
    decode_dictionary,
    is_text,
    reject_cells,
    to_arrow,
    to_mask,
)
from thinrank.io.tabular.datetimes import convert_temporal, parse_dates
from thinrank.io.tabular.identifiers import encode_ids
from thinrank.io.tabular.numbers import NumberParser
from thinrank.io.tabular.row_types import find_totals, match_total_mentions
from thinrank.io.tabular.table_source import TableSource

_CHUNKS_PER_ROUND = 32  # Errors are raised between rounds.
_ID_ROLES = "user", "item"

type _Chunk = dict[str, Any]  # Some rows: an array for each role.


class NoRowsError(InputError):
    """A source is empty, or all its rows are."""

    def __init__(self, message: str = "There are no rows to read.") -> None:
        super().__init__(message)


@dataclasses.dataclass
class Interactions:
    """Parsed rows, which their consumer frees as it goes.

    Attributes
    ----------
    chunks : dict
        For each role, its column in chunks: `encode_ids` arrays for ids, and floats otherwise.
    is_untyped : bool
        Whether the source stores numbers as text.
    column_names : dict
        The name of each role's column, if the columns have names.
    notes : list of str
        A sentence for each guess and omission in parsing.
    """

    chunks: dict[str, list[Any]]
    is_untyped: bool
    column_names: dict[str, str]
    notes: list[str]

    def pop_numbers(self, role: str) -> FloatArray:
        """Remove and concatenate the chunks of a numeric role."""
        chunks = self.chunks.pop(role)
        dtype = np.result_type(*{chunk.dtype for chunk in chunks})
        values, start = np.empty(sum(map(len, chunks)), dtype), 0
        while chunks:
            values[start : (start := start + len(chunks[0]))] = chunks[0]
            del chunks[0]
        return values


def _narrow_floats(values: FloatArray) -> FloatArray:
    """Convert to float32 if that changes no value."""
    with np.errstate(over="ignore"):
        single = values.astype(np.float32)
    return single if ((single == values) | np.isnan(single)).all() else values


def _find_blank_ids(ids: Column) -> BoolArray:
    is_blank = pc.equal(ids.dictionary.cast(pa.string()), "").fill_null(True)
    if not (ids.null_count or pc.any(is_blank).as_py()):
        return np.zeros(len(ids), bool)
    return np.asarray(is_blank.take(ids.indices).fill_null(True))


def _find_total_labels(ids: Column) -> BoolArray:
    return to_mask(pa.array(match_total_mentions(ids.dictionary)).take(ids.indices))


def parse_event_times(column: Column) -> FloatArray | Column:
    """Return numbers that increase with time, or else the text as a dictionary array."""
    column = decode_dictionary(column)
    if pa.types.is_temporal(column.type):
        return convert_temporal(column)
    try:
        NumberParser().parse_column(column[:64])  # Dates fail here, before the long attempt.
        return NumberParser().parse_column(column)
    except CellError as error:
        if not is_text(column):
            raise CellError(error.row, error.reason, "time") from None
        return column.dictionary_encode(null_encoding="encode")


class _ChunkParser:
    """Parses the chunks of one table, on any thread."""

    def __init__(self, table: TableSource, indices: Mapping[str, int]) -> None:
        self._table, self._indices = table, indices
        self.total_counts: list[int] = []

    def _find_ignored_rows(self, chunk: _Chunk, is_blank: list[BoolArray]) -> BoolArray:
        """Find the rows that lack an id because they are blank, footnotes or totals."""
        if "rating" not in chunk:
            return is_blank[0] & is_blank[1]
        lacks_id = is_blank[0] | is_blank[1]
        is_ignored = lacks_id & np.isnan(chunk["rating"])
        if self._table.has_annotations and lacks_id.any():
            is_total = _find_total_labels(chunk["user"]) | _find_total_labels(chunk["item"])
            self.total_counts.append(int(np.count_nonzero(is_total & lacks_id)))
            is_ignored |= is_total & lacks_id
        return np.asarray(is_ignored)

    def _parse_chunk(self, columns: list[Column]) -> tuple[_Chunk | tuple[CellError, str], int]:
        """Return the parsed rows, or an error and its role, and the number of rows read."""
        parsers = {
            "rating": lambda column: _narrow_floats(self._table.parse_numbers(column)),
            "time": parse_event_times,
        }
        chunk: _Chunk = {}
        try:
            for role, column in zip(self._indices, columns, strict=True):
                chunk[role] = parsers.get(role, encode_ids)(to_arrow(column))
            is_blank = [_find_blank_ids(chunk[name]) for name in _ID_ROLES]
            is_kept = ~self._find_ignored_rows(chunk, is_blank)
            for role, is_id_blank in zip(_ID_ROLES, is_blank, strict=True):
                reject_cells(is_id_blank & is_kept, f"the {role} is missing")
        except CellError as error:
            return (error, role), 0
        if not is_kept.all():
            chunk = {
                role: column[is_kept] if isinstance(column, np.ndarray) else column.filter(is_kept)
                for role, column in chunk.items()
            }
        return chunk, len(is_kept)

    def parse_all(self) -> list[_Chunk]:
        """Parse every chunk. One thread reads ahead while the others parse."""
        readers, lock = (
            enumerate(self._table.iter_chunks([*self._indices.values()])),
            threading.Lock(),
        )
        results: dict[int, Any] = {}

        def parse_next(_: int) -> None:
            with lock:
                index, read_chunk = next(readers, (0, None))
            if read_chunk:
                results[index] = self._parse_chunk(read_chunk())

        chunks, row_offset = list[_Chunk](), 0
        while True:
            run_parallel(parse_next, [*range(_CHUNKS_PER_ROUND)])
            if not results:
                return chunks
            for result, row_count in map(results.pop, sorted(results)):
                if isinstance(result, tuple):
                    error, role = result
                    error.row += row_offset
                    raise self._table.format_error(error, self._indices[role])
                chunks += [result] * bool(len(result["user"]))
                row_offset += row_count


def _convert_date_chunks(table: TableSource, index: int, chunks: list[Any]) -> list[str]:
    """Replace the text among `chunks` by seconds, under one field order. Return any guess."""
    texts = [chunk.dictionary for chunk in chunks if not isinstance(chunk, np.ndarray)]
    if not texts:
        return []
    distinct = pa.concat_arrays(texts).unique()
    try:
        if (dates := parse_dates(distinct, table.options.dayfirst)) is None:
            raise CellError(0, "the date has no year")
    except CellError as error:
        column = combine_chunks(decode_dictionary(table.read_columns([index])[0]))
        row = pc.index(column, distinct[error.row].as_py()).as_py()
        option = "dayfirst or time" if error.option == "dayfirst" else "time"
        raise table.format_error(CellError(max(row, 0), error.reason, option), index) from None
    seconds = _narrow_floats(dates.seconds)
    for position, chunk in enumerate(chunks):
        if not isinstance(chunk, np.ndarray):
            chunks[position] = seconds[pc.index_in(chunk.dictionary, distinct)].take(chunk.indices)
    return [dates.guess] if dates.guess else []


def _drop_final_total(chunks: dict[str, list[Any]]) -> bool:
    """Drop the last row if it is labelled as a total and holds the sum of the ratings."""
    if not any(_find_total_labels(chunks[role][-1][-1:])[0] for role in _ID_ROLES):
        return False
    ratings = np.concatenate(chunks["rating"], dtype=float)[:, None]
    is_last = np.arange(len(ratings)) == len(ratings) - 1
    if is_total := bool(
        find_totals(ratings, np.zeros_like(is_last), is_last, allow_means=False)[-1]
    ):
        for column in chunks.values():
            column[-1] = column[-1][:-1]
    return is_total


def parse_interactions(table: TableSource, indices: Mapping[str, int]) -> Interactions:
    """Parse the columns at `indices`, whose keys are user, item and perhaps rating and time."""
    if "rating" in indices:
        table.reject_formulas(indices["rating"])
    parser = _ChunkParser(table, indices)
    parsed = parser.parse_all()
    if not parsed:
        raise NoRowsError
    chunks = {role: [chunk[role] for chunk in parsed] for role in indices}
    parsed.clear()
    notes = table.get_notes()
    if "time" in chunks:
        notes += _convert_date_chunks(table, indices["time"], chunks["time"])
    has_final_total = "rating" in chunks and table.has_annotations and _drop_final_total(chunks)
    if total_count := sum(parser.total_counts) + has_final_total:
        notes.append(f"Skipped rows of totals: {total_count:,}.")
    pa.default_memory_pool().release_unused()
    names = {role: str(table.labels[index]) for role, index in indices.items()}
    return Interactions(chunks, table.is_untyped, names if table.has_header else {}, notes)
