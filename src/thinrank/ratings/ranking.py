"""Exact top-n maximum inner product search, by blocked products and a heap for each query."""

__lazy_modules__ = ["thinrank.kernels.ranking"]

import numpy as np

from thinrank.core.arrays import FloatArray, IndexArray
from thinrank.core.checks import check_count
from thinrank.core.progress import map_batch
from thinrank.core.threads import split_range
from thinrank.kernels.ranking import select_top_scores
from thinrank.linalg.padding import pad_rows

_BLOCK_SIZE, _CHUNK_SIZE = 2**18, 2**22  # The scores in one cached product, and in one task.
_DEFAULT_MIN_RATINGS, _MIN_CANDIDATES_PER_RESULT = 10, 5


def rank_items(
    queries: FloatArray,
    items: FloatArray,
    item_counts: IndexArray,
    excluded: tuple[IndexArray, IndexArray, FloatArray],
    n: int,
    min_ratings: int | None,
) -> tuple[IndexArray, IndexArray, FloatArray]:
    """Select the `n` largest entries in each row of `queries @ items.T`.

    `excluded` is `(rows, indptr, indices)`: query i skips the items in row `rows[i]` of that CSR
    pattern. Items whose count is below `min_ratings` are skipped too. Return the query, the item
    and the score of each result, ordered by query and then by descending score.
    """
    n, (rows, indptr, indices) = check_count(n, "n"), excluded
    if min_ratings is None:  # Lower the default until enough candidates remain.
        required = _MIN_CANDIDATES_PER_RESULT * n + int(np.diff(indptr)[rows].max(initial=0))
        cutoff = np.sort(item_counts)[-min(required, len(item_counts))]
        min_ratings = min(_DEFAULT_MIN_RATINGS, int(cutoff))
    candidates = np.flatnonzero(item_counts >= check_count(min_ratings, "min_ratings", minimum=0))
    # Items with high mean scores go first, so that few later scores enter the heaps.
    candidates = candidates[np.argsort(-(items[candidates] @ queries.sum(axis=0)), kind="stable")]
    count = len(candidates)
    item_columns = np.full(len(items), count)
    item_columns[candidates] = np.arange(count)
    matrix = pad_rows(np.vstack([items[candidates], np.zeros_like(items[:1])]).T)
    heaps = np.full((len(queries), min(n, count)), -np.inf, np.float32)
    columns, block_rows = np.zeros(heaps.shape, np.intp), max(_BLOCK_SIZE // matrix.shape[1], 8)

    def rank_chunk(chunk: slice) -> None:
        workspace = np.empty((min(block_rows, chunk.stop - chunk.start), matrix.shape[1]), "f")
        for start in range(chunk.start, chunk.stop, block_rows):
            block = slice(start, min(start + block_rows, chunk.stop))
            scores = np.matmul(queries[block], matrix, out=workspace[: block.stop - start])
            scores[:, count:] = -np.inf
            select_top_scores(
                scores, rows[block], indptr, indices, item_columns, heaps[block], columns[block]
            )

    if heaps.size:
        map_batch(rank_chunk, split_range(len(queries), _CHUNK_SIZE // matrix.shape[1]), "Users")
    order = np.argsort(-heaps, axis=1, kind="stable")
    scores, columns = np.take_along_axis(heaps, order, 1), np.take_along_axis(columns, order, 1)
    is_valid = scores > -np.inf
    return np.nonzero(is_valid)[0], candidates[columns[is_valid]], scores[is_valid]
