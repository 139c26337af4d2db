"""A table in delimited text, which is written back with only its filled cells changed."""

import collections
import functools
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Self

import pyarrow as pa

from thinrank.core.errors import InputError
from thinrank.core.progress import report_progress
from thinrank.core.threads import map_parallel
from thinrank.io.parsing import convert_parse_errors, summarize_error
from thinrank.io.tabular.cells import Column
from thinrank.io.tabular.csv_dialect import COMMENT, CsvDialect, Record, sniff_dialect
from thinrank.io.tabular.header_detection import (
    SAMPLE_ROW_COUNT,
    HeaderHints,
    HeaderPosition,
    detect_header,
)
from thinrank.io.tabular.options import ParseOptions
from thinrank.io.tabular.table_source import (
    ChunkReader,
    Fills,
    TableSource,
    check_column_count,
    get_labels,
)
from thinrank.io.text import detect_encoding, open_text

_BLOCK_CHARACTERS = 2**24
_SAMPLE_CHARACTERS = 2**21
_MAX_PREAMBLE_LINES = 100_000
_MAX_QUOTED_LINES = 1000
_PARALLEL_BLOCKS = 8
TEXT_FORMAT = "text in one encoding"


def _read_sample(path: Path, encoding: str | None) -> tuple[list[str], list[str]]:
    """Return the leading comments and blank lines, and a sample of the lines after them."""
    preamble, sample, size = list[str](), list[str](), 0
    with open_text(path, encoding) as file:
        for line in itertools.islice(file, _MAX_PREAMBLE_LINES):
            is_comment = COMMENT.match(line) or re.match(r"[#%](?!N/A)[^,;|\t]*$", line)
            if not sample and (is_comment or not line.strip()):
                preamble.append(line)
                continue
            sample.append(line)
            size += len(line)
            if len(sample) > 20 * SAMPLE_ROW_COUNT or (
                size > _SAMPLE_CHARACTERS and len(sample) > 5
            ):
                break
    return preamble, sample


def _find_header(
    records: list[Record],
    comments: list[Record],
    width: int,
    options: ParseOptions,
    hints: HeaderHints | None,
) -> tuple[list[Record], HeaderPosition]:
    """Return the records that the position indexes, which include a comment if it is the header."""

    def locate_header(candidates: list[Record], header: int | None = None) -> HeaderPosition:
        rows = [record.fields for record in candidates]
        return detect_header(rows, width, options.missing_tokens, hints, header)

    if options.header is not None:
        records = [each for each in comments if each.line_number == options.header] + records
        line_numbers = [0, *(record.line_number for record in records)]
        if options.header not in line_numbers:
            raise InputError(f"header={options.header} is a blank line, or is too far down.")
        return records, locate_header(records, line_numbers.index(options.header) - 1)
    position = locate_header(records)
    has_only_units = position.header is not None and all(
        re.match(r"\s*([(\[]|$)", cell) for cell in records[position.header].fields
    )
    if (position.header is None or has_only_units) and width > 1:
        # `numpy.savetxt` writes the header as a comment, and NOAA its units as another.
        full = [*itertools.takewhile(lambda each: len(each.fields) == width, comments[:-3:-1])]
        has_units = len(full) == 2 and re.search(r"\w/\w|\bdeg", full[0].text)
        commented = full[: 1 + bool(has_units)][::-1] + records
        if full and (commented_position := locate_header(commented)).header == 0:
            return commented, commented_position
    return records, position


def _split_record(record: str, separator: str) -> list[str]:
    """Return the raw fields at the even indices, and the separators at the odd ones."""
    parts = re.split(r"([ \t]+)" if separator == " " else f"({re.escape(separator)})", record)
    index = 0
    while '"' in record and index < len(parts) - 1:
        if re.fullmatch(r'"(?:[^"]|"")*+', parts[index]):  # The separator is inside quotes.
            parts[index : index + 3] = ["".join(parts[index : index + 3])]
        else:
            index += 2
    return parts


class CsvFile(TableSource):
    """A `TableSource` whose columns are all text."""

    is_untyped = has_annotations = True

    def __init__(
        self,
        paths: Sequence[Path],
        labels: Sequence[Any],
        options: ParseOptions,
        encoding: str | None,
        dialect: CsvDialect,
        skipped_count: int = 0,
    ) -> None:
        """Read `paths` as one table, each from line `skipped_count + 1`."""
        super().__init__(str(paths[0]), labels, options)
        self._paths, self._encoding, self._skipped_count = paths, encoding, skipped_count
        self._dialect, self.has_semicolons = dialect, dialect.separator == ";"
        self._sample: list[Record] = []

    @classmethod
    def from_path(cls, path: Path, options: ParseOptions, hints: HeaderHints | None) -> Self:
        """Detect the encoding, the dialect and the header from the start of the file."""
        encoding = detect_encoding(path)
        preamble, lines = _read_sample(path, encoding)
        dialect = sniff_dialect(lines)
        check_column_count(path, dialect.width)
        records = dialect.iter_records(lines, len(preamble) + 1)
        if not (sample := [*itertools.islice(records, SAMPLE_ROW_COUNT)]):
            raise InputError(f"{path} has no rows.")
        markers = "#% " if dialect.separator == " " else "# "  # Elsewhere "% fat" is a name.
        uncommented = (line.lstrip(markers).replace('"', "") for line in preamble)
        comments = [*CsvDialect(dialect.separator).iter_records(uncommented)]
        sample, (header_index, first) = _find_header(
            sample, comments, dialect.width, options, hints
        )
        body = sample[first:]
        header_fields = None if header_index is None else sample[header_index].fields
        labels = get_labels(header_fields, [record.fields for record in body], dialect.width)
        if header_fields and len(header_fields) == dialect.width:
            # A line that lacks a column with a role could as well lack an earlier one.
            with_roles = [
                i for role in (hints.roles if hints else ()) for i in role.find_columns(labels)
            ]
            dialect = dialect.allow_short_lines(
                max(with_roles, default=2 if hints else 0) + 1, body
            )
        last = sample[first - 1] if first else None
        skipped_count = max(last.line_number + last.text.count("\n") if last else 0, len(preamble))
        table = cls([path], labels, options, encoding, dialect, skipped_count)
        table._sample = body
        table._skipped_lines[-1] = [
            record.text
            for index, record in enumerate(sample[:first])
            if index != header_index and any(record.fields)
        ]
        return table

    def _iter_records(self) -> Iterator[tuple[Path, Record]]:
        for path in self._paths:
            with open_text(path, self._encoding) as file:
                lines = itertools.islice(file, self._skipped_count, None)
                for record in self._dialect.iter_records(lines, self._skipped_count + 1):
                    yield path, record

    def _iter_rows(self) -> Iterator[tuple[Path, Record]]:
        return (pair for pair in self._iter_records() if self._dialect.is_row(pair[1]))

    def _iter_blocks(self) -> Iterator[str]:
        """Yield the text in blocks of whole records."""
        pending, character_count = list[str](), 0
        for path in self._paths:
            with convert_parse_errors(path, TEXT_FORMAT), open_text(path, self._encoding) as file:
                collections.deque(itertools.islice(file, self._skipped_count), 0)
                while text := file.read(_BLOCK_CHARACTERS) + file.readline():
                    report_progress("Millions of characters", character_count // 10**6)
                    character_count += len(text)
                    is_in_quotes = '"' in text and text.count('"') % 2
                    for line in itertools.islice(file, _MAX_QUOTED_LINES * is_in_quotes):
                        text += line
                        if line.count('"') % 2:
                            break
                    is_terminated = text.endswith("\n") or self._dialect.min_width
                    pending.append(text if is_terminated else text + "\n")
                    if sum(map(len, pending)) >= _BLOCK_CHARACTERS:
                        yield "".join(pending)
                        pending = []
        if pending:
            yield "".join(pending)

    def _check_records(self) -> None:
        """Raise for the first record that has an unclosed quote or the wrong width."""
        dialect = self._dialect
        for path, record in self._iter_records():
            if '"' in record.text and dialect.has_unclosed_quote(f"{record.text}\n"):
                reason = "a quote opens here and is never closed"
            elif dialect.is_malformed(record):
                reason = f"it has {len(record.fields)} fields, and the others {dialect.width}"
                if dialect.is_abbreviated(record.fields, f"{record.text}\n"):
                    reason += "; if the file is not truncated, add a line break at its end"
            else:
                continue
            text = record.text.partition("\n")[0][:200]
            raise InputError(f"{path}, line {record.line_number}: {reason}: {text!r}.")

    def _parse_block(self, block_index: int, block: str, indices: Sequence[int]) -> list[Column]:
        skipped = self._skipped_lines[block_index] = []
        with convert_parse_errors(self.name, TEXT_FORMAT):
            try:
                columns = self._dialect.parse_block(block, indices, skipped)
            except pa.ArrowInvalid as error:
                self._check_records()
                raise InputError(f"{self.name} cannot be read: {summarize_error(error)}.") from None
            has_multiline_fields = '"' in block and len(columns[0]) <= block.count("\n", 0, -1)
            if has_multiline_fields and self._dialect.has_unclosed_quote(block):
                self._check_records()
        return columns

    def iter_chunks(self, indices: Sequence[int]) -> Iterator[ChunkReader]:
        """Yield a reader for each block of text."""
        for block_index, block in enumerate(self._iter_blocks()):
            yield functools.partial(self._parse_block, block_index, block, indices)

    def read_columns(self, indices: Sequence[int]) -> list[Column]:
        """Parse all blocks, several at a time."""
        chunks: list[list[Column]] = []
        for readers in itertools.batched(self.iter_chunks(indices), _PARALLEL_BLOCKS):
            chunks += map_parallel(lambda read_chunk: read_chunk(), readers)
        return [
            pa.chunked_array([chunk[j] for chunk in chunks], pa.string())
            for j in range(len(indices))
        ]

    def read_head(self, indices: Sequence[int]) -> list[Column]:
        """Return the rows that the header was detected from."""
        return self._dialect.select_columns(self._sample, indices)

    def locate_cell(self, row: int, column: int) -> tuple[str, Any]:
        """Return the line, and the file if there are several."""
        path, record = next(itertools.islice(self._iter_rows(), row, None))
        file = f" of {path}" * (len(self._paths) > 1)
        return f"line {record.line_number}{file}", "".join(record.fields[column : column + 1])

    def _patch_record(self, record: str, cells: list[tuple[int, str]], fills: Fills) -> str:
        separator, body = self._dialect.separator, record.rstrip("\r\n")
        indent = len(body) - len(body.lstrip(" \t")) if separator == " " else 0
        parts = _split_record(body[indent:], separator)
        for fill_index, digits in cells:
            column = fills.column_indices[fill_index]
            parts += [separator, ""] * (column - len(parts) // 2)
            decimal, prefix, suffix = fills.formats[fill_index]
            old, new = parts[2 * column], prefix + digits.replace(".", decimal or ".") + suffix
            needs_quotes = old.startswith('"') or separator in new
            parts[2 * column] = f'"{new}"' if needs_quotes else " " * old.startswith(" ") + new
        return body[:indent] + "".join(parts) + record[len(body) :]

    def write_patched(self, file: BinaryIO, fills: Fills) -> None:
        """Keep the encoding, the line ends and every character outside the filled cells."""
        output = io.TextIOWrapper(file, self._encoding, newline="")
        rows, previous_row, copied_count = self._iter_rows(), -1, 0
        fills = fills._replace(column_indices=fills.column_indices.tolist())
        with open_text(self._paths[0], self._encoding, newline="") as lines:
            for row, cells in fills.iter_rows():
                _, record = next(itertools.islice(rows, row - previous_row - 1, None))
                output.writelines(itertools.islice(lines, record.line_number - 1 - copied_count))
                line_count = 1 + record.text.count("\n")
                text = "".join(itertools.islice(lines, line_count))
                output.write(self._patch_record(text, cells, fills))
                previous_row, copied_count = row, record.line_number - 1 + line_count
            output.writelines(lines)
        output.detach()
