"""The dialect of delimited text, and its fields as strings."""

import collections
import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import pyarrow as pa
import pyarrow.csv

from thinrank.io.tabular.cells import Column, is_missing_token
from thinrank.io.tabular.header_detection import SAMPLE_ROW_COUNT
from thinrank.io.tabular.numbers import is_number

_SEPARATORS = "::", "\t", ";", ",", "|", " "
_UNIT_SEPARATOR = "\x1f"  # Replaces the separators that are not a single character.
_MIN_SHORT_LINES = 3
_WORD = re.compile(r"[^\W\d]{3}")
_FOOTNOTE = re.compile(r"\s*([*©]|[^\W\d][^\d:,;|\t]*: )")
COMMENT = re.compile(r"(#+|%+)( (?!of )|$|[-=*]{2})")
"""The start of a comment. Unlike these, #1 and #N/A may be values, and # or # of rooms a name."""

# The csv module refuses long fields, such as reviews, and has only this global setting.
csv.field_size_limit(max(csv.field_size_limit(), 2**26))


class Record(NamedTuple):
    """One record of a file. It starts on line `line_number`, from 1, and may span several."""

    line_number: int
    text: str
    fields: list[str]


@dataclasses.dataclass(frozen=True)
class CsvDialect:
    """How the lines of a file split into fields."""

    separator: str
    width: int = 0
    min_width: int | None = None
    """The fewest fields on a line, if lines may omit their trailing empty fields."""

    @property
    def _delimiter(self) -> str:
        return _UNIT_SEPARATOR if self.separator in ("::", " ") else self.separator

    def _translate_separators(self, text: str) -> str:
        """Replace each separator outside quotes by the single-character `_delimiter`."""
        if self.separator == self._delimiter:
            return text
        pattern = "::"
        if self.separator == " ":
            text, pattern = re.sub(r"(?m)^[ \t]+|[ \t]+$", "", text), r"[ \t]+"
        if '"' not in text:
            return (
                text.replace("::", _UNIT_SEPARATOR)
                if pattern == "::"
                else re.sub(pattern, _UNIT_SEPARATOR, text)
            )
        return re.sub(rf'("[^"\n]*")|{pattern}', lambda match: match[1] or _UNIT_SEPARATOR, text)

    def _is_skippable(self, translated: str) -> bool:
        """Return whether a line of the wrong width is blank, a comment or prose."""
        return (
            not translated.strip(f" \t{self._delimiter}")
            or translated.startswith(("#", "%"))
            or bool(self._delimiter not in translated and _WORD.search(translated))
        )

    def is_row(self, record: Record) -> bool:
        """Return whether `parse_block` gives a row for `record`."""
        return len(record.fields) == self.width and not self._is_comment(record.text)

    def _is_comment(self, text: str) -> bool:
        """A comment may have as many separators as a row, but no number between them."""
        if not COMMENT.match(text):
            return False
        fields = self._translate_separators(text).split(self._delimiter)
        return self.separator == " " or not any(map(is_number, fields))

    def is_malformed(self, record: Record) -> bool:
        """Return whether `record` has the wrong width and may not be skipped."""
        is_skippable = self._is_skippable(self._translate_separators(record.text))
        return len(record.fields) != self.width and not is_skippable

    def is_abbreviated(self, fields: list[str], text: str) -> bool:
        """Return whether a line omits trailing empty fields. An unterminated one may be cut off."""
        return (
            (self.min_width or self.width) <= len(fields) < self.width
            and text.endswith("\n")
            and not (
                self._is_skippable(self._translate_separators(text[:-1])) or _FOOTNOTE.match(text)
            )
        )

    def allow_short_lines(self, min_width: int, records: Sequence[Record]) -> Self:
        """Accept lines of `min_width` fields or more, if `records` routinely omit empty ones.

        A few short lines may have lost a field instead, and the last ones may be footnotes. With
        spaces as the separator, the omitted field could be any.
        """
        full = [i for i, record in enumerate(records) if len(record.fields) == self.width]
        writes_empty_fields = any(is_missing_token(records[i].fields[-1]) for i in full)
        inner = records[: max(full, default=0)]
        widths = [len(record.fields) for record in inner if self.is_malformed(record)]
        is_routine = sum(1 < width < self.width for width in widths) >= _MIN_SHORT_LINES
        if writes_empty_fields or not is_routine or self.separator == " ":
            return self
        return dataclasses.replace(self, min_width=max(min_width, min(widths)))

    def iter_records(self, lines: Iterable[str], first_line_number: int = 1) -> Iterator[Record]:
        """Yield the records that are not blank. This is slow: for samples, errors and patching."""
        source, copy = itertools.tee(lines)
        reader, line_count = (
            csv.reader(map(self._translate_separators, source), delimiter=self._delimiter),
            0,
        )
        for fields in reader:
            text = "".join(itertools.islice(copy, reader.line_num - line_count))
            if self.is_abbreviated(fields, text):
                fields += [""] * (self.width - len(fields))
            if any(map(str.strip, fields)) or self.width in (1, len(fields)):
                yield Record(first_line_number + line_count, text.rstrip("\n"), fields or [""])
            line_count = reader.line_num

    def has_unclosed_quote(self, text: str) -> bool:
        """Return whether a quote is not closed at the end of a field, and spans later lines."""
        end = re.escape(self._delimiter)
        pattern = rf'(?m)(?:^|(?<={end}))"((?:[^"]|"")*+)("(?= *(?:{end}|$)))?'
        matches = re.finditer(pattern, self._translate_separators(text))
        return any(not match[2] and "\n" in match[1] for match in matches)

    def parse_block(
        self, block: str, indices: Sequence[int], skipped_lines: list[str]
    ) -> list[Column]:
        """Split whole records into the columns `indices`, or raise `ArrowInvalid`.

        Comments and prose are appended to `skipped_lines`.
        """

        def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
            if row.text.strip(f" \t{self._delimiter}"):
                skipped.append(row.text)
            return "skip" if self._is_skippable(row.text) else "error"

        if self._has_full_comment(block):
            return self._parse_records(block, indices, skipped_lines)
        data, names = (
            self._translate_separators(block).encode(),
            [str(i) for i in range(self.width)],
        )
        skipped: list[str] = []
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(data),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(data) + 1, column_names=names
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self._delimiter,
                    newlines_in_values='"' in block,
                    ignore_empty_lines=self.width
                    > 1,  # In a single column they are missing values.
                    invalid_row_handler=handle_invalid_row,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()),
                    include_columns=[names[i] for i in indices],
                    check_utf8=False,
                ),
            )
        except pa.ArrowInvalid:
            if self.min_width is None:
                raise
            return self._parse_records(block, indices, skipped_lines)
        skipped_lines += skipped
        return [column.combine_chunks() for column in table.columns]

    def _has_full_comment(self, block: str) -> bool:
        """Return whether Arrow could take a comment for a row."""
        if not any(mark in block for mark in ("#", "%")):
            return False
        comments = filter(self._is_comment, re.findall(r"\n([#%].*)", f"\n{block}"))
        return any(
            '"' in text or self._translate_separators(text).count(self._delimiter) + 1 == self.width
            for text in comments
        )

    def _parse_records(
        self, block: str, indices: Sequence[int], skipped_lines: list[str]
    ) -> list[Column]:
        """`parse_block` in Python, which unlike Arrow can pad a line or skip a full one."""
        records = [*self.iter_records(io.StringIO(block))]
        if any(map(self.is_malformed, records)):
            raise pa.ArrowInvalid(f"a line does not have {self.width} fields")
        skipped_lines += [record.text for record in records if not self.is_row(record)]
        return self.select_columns(records, indices)

    def select_columns(self, records: Iterable[Record], indices: Sequence[int]) -> list[Column]:
        """Return the columns `indices` of those `records` that are rows."""
        rows = [record.fields for record in records if self.is_row(record)]
        return [pa.array([row[index] for row in rows], pa.string()) for index in indices]


def _has_decimal_commas(records: list[Record]) -> bool:
    """Decimal commas split lines evenly too, but lie between digits, beside another separator."""
    return all(
        re.search(r"[;\t|]", record.text) and not re.search(r"(?<!\d),|,(?!\d)", record.text)
        for record in records[len(records) // 2 :][:20]
    )


def _is_header_widest(records: list[Record], common_width: int) -> bool:
    """Return whether the widest records are a header above all rows, and then some data."""
    width = max(len(record.fields) for record in records)
    top, *others = (record for record in records if len(record.fields) == width)
    first_common = next(record for record in records if len(record.fields) == common_width)
    return (
        top.line_number <= first_common.line_number
        and bool(top.fields[-1])
        and not any(map(is_number, top.fields))
        and any(any(map(is_number, record.fields)) for record in others)
    )


def sniff_dialect(lines: Sequence[str]) -> CsvDialect:
    """Return the dialect under which `lines` agree best on their width. It may have one column."""
    lines = [line for line in lines if not COMMENT.match(line)] or lines
    candidates = []
    for separator in _SEPARATORS:
        try:
            records = CsvDialect(separator).iter_records(lines)
            sample = [*itertools.islice(records, SAMPLE_ROW_COUNT)]
        except csv.Error:  # Under the wrong separator, a quote may seem never to close.
            continue
        widths = collections.Counter(len(each.fields) for each in sample if len(each.fields) > 1)
        if not widths:
            continue
        width, count = max(widths.items(), key=lambda pair: pair[::-1])
        are_most_short = width < max(widths) or 2 * count < len(sample)
        if are_most_short and separator != " " and _is_header_widest(sample, width):
            width, count = max(widths), widths.total()
        if (agreement := round(count / len(sample), 1)) >= 0.3:
            is_majority = separator != " " and 2 * count >= len(sample)
            is_separator = separator != "," or not _has_decimal_commas(sample)
            score = is_majority, agreement, is_separator, width
            candidates.append((score, CsvDialect(separator, width)))
    single_column = (), CsvDialect(_UNIT_SEPARATOR, 1)
    return max(candidates, key=lambda candidate: candidate[0], default=single_column)[1]
