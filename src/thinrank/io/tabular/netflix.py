"""The Netflix Prize's layout: a `movie:` line, and then that movie's `user,rating,date` lines."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thinrank.io.tabular.cells import Column
from thinrank.io.tabular.csv_dialect import CsvDialect, Record
from thinrank.io.tabular.csv_file import CsvFile
from thinrank.io.tabular.header_detection import SAMPLE_ROW_COUNT
from thinrank.io.tabular.options import ParseOptions
from thinrank.io.tabular.table_source import ChunkReader
from thinrank.io.text import open_text

_MOVIE_LINE = re.compile(r"\s*\d+:\s*")
_MAX_LINE_LENGTH = 200


def _detect_width(path: Path) -> int:
    """Return the number of fields on a line of a file in this layout, and 0 for any other file."""
    with open_text(path, "latin-1") as file:
        lines = iter(functools.partial(file.readline, _MAX_LINE_LENGTH), "")
        lines = filter(str.strip, itertools.islice(lines, SAMPLE_ROW_COUNT))
        if not _MOVIE_LINE.fullmatch(next(lines, "").removeprefix("ï»¿")):
            return 0
        return next((line.count(",") + 1 for line in lines if not _MOVIE_LINE.fullmatch(line)), 0)


class NetflixFiles(CsvFile):
    """A `TableSource` with the columns user, rating and time as far as present, and then item."""

    has_annotations = False

    @classmethod
    def try_open(cls, path: Path, options: ParseOptions) -> Self | None:
        """Open a file or a directory, or return None if it is not in this layout."""
        paths = sorted(filter(Path.is_file, path.glob("[!.]*"))) if path.is_dir() else [path]
        widths = [*map(_detect_width, paths)]
        if not (width := max(widths, default=0)):
            return None
        # The Prize's directory also has titles, and lists of pairs without their ratings.
        paths = [each for each, own in zip(paths, widths, strict=True) if own == width]
        # The list of pairs to predict has dates and no ratings.
        labels = [*("user", "rating", "time", *[""] * width)[:width], "item"]
        return cls(paths, labels, options, "utf-8-sig", CsvDialect(",", width))

    def _iter_records(self) -> Iterator[tuple[Path, Record]]:
        return (pair for pair in super()._iter_records() if not _MOVIE_LINE.fullmatch(pair[1].text))

    def _parse_groups(self, block: str, movie: str, indices: Sequence[int]) -> list[Column]:
        """Parse a block whose first lines belong to `movie`."""
        item_index = self._dialect.width
        # Pad each `17:` to the full width. One character is found many times faster than two.
        first, *parts = block.split(":")
        padding = "," * (item_index - 1)
        block = ":".join([first, *(padding * part.startswith("\n") + part for part in parts)])
        stored = sorted({0, *indices} - {item_index})
        columns = dict(zip(stored, self._parse_block(0, block, stored), strict=True))
        is_movie = pc.ends_with(columns[0], ":")
        movies = pa.concat_arrays(
            [pa.array([movie]), pc.utf8_rtrim(columns[0].filter(is_movie), ":")]
        )
        is_rating = ~np.asarray(is_movie)
        codes = np.cumsum(~is_rating, dtype=np.int32)[is_rating]
        items, mask = pa.DictionaryArray.from_arrays(codes, movies), pa.array(is_rating)
        return [items if i == item_index else columns[i].filter(mask) for i in indices]

    def iter_chunks(self, indices: Sequence[int]) -> Iterator[ChunkReader]:
        """Yield a reader for each block of text."""
        movie = ""
        for block in self._iter_blocks():
            yield functools.partial(self._parse_groups, block, movie, indices)
            if (end := block.rfind(":\n")) >= 0:
                movie = block[block.rfind("\n", 0, end) + 1 : end]
