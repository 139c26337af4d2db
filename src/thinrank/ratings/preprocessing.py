"""From parsed rows to a `RatingMatrix`, in steps that a cluster can run on each partition."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from thinrank.core.arrays import FloatArray, IndexArray, Shape
from thinrank.core.errors import InputError
from thinrank.io.data_checks import describe_far_times, find_sentinels, format_sentinel_note
from thinrank.io.tabular.interactions import Interactions
from thinrank.ratings.id_index import IdIndex, pop_ids
from thinrank.ratings.partitions import (
    LocalStore,
    Partition,
    PartitionStore,
    iterate_chunks,
    merge_marginals,
    sum_by_index,
)
from thinrank.ratings.rating_matrix import RatingMatrix

_MAX_RATINGS = 2**31 - 1
_SAMPLE_SIZE = 10_000

type RawPartition = tuple[Partition, FloatArray | None]
"""Unscaled ratings, and their times. Both are in input order, which `data_indices` refers to."""


class EncodedRows(NamedTuple):
    """The rows that have a rating, with ids replaced by indices."""

    users: IdIndex
    items: IdIndex
    columns: dict[str, FloatArray]
    """The columns by role."""
    skipped_count: int


def _drop_unused_ids(ids: IdIndex, codes: FloatArray) -> tuple[IdIndex, FloatArray]:
    is_used = sum_by_index(codes, len(ids)) > 0
    new_codes = np.cumsum(is_used, dtype=np.int32) - 1
    return IdIndex(ids.entries.filter(is_used)), new_codes[codes]


def _sort_keys(keys: FloatArray, max_key: int) -> FloatArray | None:
    """Sort `keys` in place. Return the stable permutation, or None if they were sorted."""
    chunks = [*iterate_chunks(len(keys))]
    if all((np.diff(keys[chunk.start : chunk.stop + 1]) >= 0).all() for chunk in chunks):
        return None
    index_bits = len(keys).bit_length()
    if max_key.bit_length() + index_bits > 63:
        order = np.argsort(keys, kind="stable")
        keys[:] = keys[order]
        return order
    # Packing each row's index into the low bits is several times faster than argsort.
    for chunk in chunks:
        keys[chunk] = keys[chunk] << index_bits | np.arange(chunk.start, chunk.stop)
    keys.sort()
    order = np.empty(len(keys), np.int32)
    for chunk in chunks:
        order[chunk], keys[chunk] = keys[chunk] & (2**index_bits - 1), keys[chunk] >> index_bits
    return order


def _find_superseded_rows(keys: FloatArray, times: FloatArray | None) -> IndexArray:
    """Return the indices of sorted keys that recur at a later time or, in a tie, a later row."""
    equal_to_next = np.flatnonzero(keys[1:] == keys[:-1])
    duplicates = np.union1d(equal_to_next, equal_to_next + 1)
    if times is not None:
        sort_keys = np.nan_to_num(times[duplicates], nan=-np.inf), keys[duplicates]
        duplicates = duplicates[np.lexsort(sort_keys)]
    return np.asarray(duplicates[:-1][keys[duplicates[:-1]] == keys[duplicates[1:]]])


def encode_rows(rows: Interactions) -> EncodedRows:
    """Index the ids, and drop rows without a rating and ids without a row. It consumes `rows`."""
    columns: dict[str, FloatArray] = {}
    users, columns["user"] = pop_ids(rows, "user")
    items, columns["item"] = pop_ids(rows, "item")
    columns |= {role: rows.pop_numbers(role) for role in [*rows.chunks]}
    if skipped_count := int(np.count_nonzero(is_missing := np.isnan(columns["rating"]))):
        for role, column in columns.items():
            columns[role] = column[~is_missing]
        users, columns["user"] = _drop_unused_ids(users, columns["user"])
        items, columns["item"] = _drop_unused_ids(items, columns["item"])
    return EncodedRows(users, items, columns, skipped_count)


def check_has_ratings(row_count: int, skipped_count: int) -> None:
    """Raise `InputError` if no row has a rating."""
    if not row_count:
        raise InputError(f"All {skipped_count:,} ratings are missing.")


def compress_rows(columns: dict[str, FloatArray], shape: Shape) -> RawPartition:
    """Sort rows into CSR form, keeping each pair's latest rating. It consumes `columns`."""
    values, times = columns.pop("rating"), columns.pop("time", None)
    if len(values) > _MAX_RATINGS:
        raise InputError(
            f"{len(values):,} ratings exceed the limit of {_MAX_RATINGS:,} for one process; "
            "fit them on a Dask cluster."
        )
    keys, (user_count, item_count) = columns.pop("user").astype(np.int64), shape
    keys *= item_count
    keys += columns.pop("item")
    order = _sort_keys(keys, user_count * item_count)
    if (keys[1:] == keys[:-1]).any():
        stale = _find_superseded_rows(
            keys, times if times is None or order is None else times[order]
        )
        order = np.delete(np.arange(len(keys), dtype=np.int32) if order is None else order, stale)
        keys = np.delete(keys, stale)
    indices = np.empty(len(keys), np.uint32)
    for chunk in iterate_chunks(len(keys)):
        indices[chunk] = keys[chunk] - keys[chunk] // item_count * item_count
    indptr = keys.searchsorted(item_count * np.arange(user_count + 1))
    return Partition(indptr, indices, values, order), times


def _transform_values(
    partition: Partition, values: FloatArray, transform: Callable[[FloatArray], FloatArray]
) -> Partition:
    """Return the pattern of `partition` with `transform(values)`, in float32 and in CSR order."""
    result, order = np.empty(len(values), np.float32), partition.data_indices
    for chunk in iterate_chunks(len(values)):
        result[chunk] = transform(values[chunk].astype(float))
    return Partition(
        partition.indptr, partition.indices, result if order is None else result[order]
    )


def _find_extremes(raw: RawPartition) -> list[float]:
    """Return the lowest and the highest rating, and the first and the last time."""
    (_, indices, values, order), times = raw
    values = values[order] if len(indices) < len(values) else values
    times = np.array([np.nan]) if times is None else times
    return [*map(float, (values.min(), values.max(), np.fmin.reduce(times), np.fmax.reduce(times)))]


def _count_ratings(raw: RawPartition, item_count: int) -> tuple[IndexArray, IndexArray]:
    return np.diff(raw[0].indptr), sum_by_index(raw[0].indices, item_count)


def _sum_times(
    raw: tuple[Partition, FloatArray], item_count: int, first: float, span: float
) -> tuple[FloatArray, FloatArray]:
    """Return each user's and item's sum of times on a scale of 0 to 1. A missing one is 0.5."""
    scaled = _transform_values(*raw, lambda times: np.nan_to_num((times - first) / span, nan=0.5))
    return scaled.sum_values(item_count)


def _convert_to_scores(raw: RawPartition, low: float, span: float) -> Partition:
    return _transform_values(
        raw[0], raw[0].values, lambda values: 1 + 4 * ((values - low) / span).clip(0, 1)
    )


def _sample_partition(raw: RawPartition) -> tuple[FloatArray, FloatArray]:
    """Return evenly spaced ratings and times."""
    partition, times = raw
    step = len(partition.values) // _SAMPLE_SIZE + 1
    return partition.values[::step], np.zeros(0) if times is None else times[::step]


def _describe_anomalies(store: PartitionStore, row_count: int, extremes: list[float]) -> list[str]:
    """Return notes on sentinels, zeros and times. `extremes` are as from `_find_extremes`."""
    values, times = map(np.concatenate, zip(*store.map_partitions(_sample_partition), strict=True))

    def count_value(value: float) -> int:
        return int(sum(store.map_partitions(lambda raw: np.count_nonzero(raw[0].values == value))))

    notes = [
        format_sentinel_note(value, f"{count_value(value):,} of the ratings", has_option=True)
        for value in find_sentinels(np.append(values, extremes[:2]))
    ]
    if np.mean(values == 0) > 0.4 and 2 * (zero_count := count_value(0)) > row_count:
        notes.append(
            f"{zero_count / row_count:.0%} of the ratings are 0; if 0 means that there is no "
            "rating, pass missing=0."
        )
    times = np.append(times, extremes[2:])
    seconds = times[~np.isnan(times)]
    return notes + describe_far_times(
        times, is_seconds=len(seconds) > 0 and 1e8 < np.median(seconds) < 1e10
    )


def assemble_matrix(
    users: IdIndex,
    items: IdIndex,
    store: PartitionStore,
    row_count: int,
    skipped_count: int,
    column_names: dict[str, str],
    notes: list[str],
) -> RatingMatrix:
    """Compute the statistics of a store of `RawPartition`s, and convert its ratings to scores."""
    extremes = np.array(store.map_partitions(_find_extremes))
    low, first = map(float, np.fmin.reduce(extremes[:, ::2]))
    high, last = map(float, np.fmax.reduce(extremes[:, 1::2]))
    if not math.isfinite(high - low):
        raise InputError(f"The range of the ratings, {low:g} to {high:g}, overflows; rescale them.")
    partition_counts = store.map_partitions(_count_ratings, item_count=len(items))
    counts, mean_times = merge_marginals(partition_counts), None
    if last > first:
        sums = merge_marginals(
            store.map_partitions(_sum_times, item_count=len(items), first=first, span=last - first)
        )
        mean_times = sums[0] / counts[0], sums[1] / counts[1]
    notes = notes + _describe_anomalies(store, row_count, [low, high, first, last])
    return RatingMatrix(
        users=users,
        items=items,
        partitions=store.derive_store(_convert_to_scores, low=low, span=high - low or 1),
        boundaries=np.cumsum([0, *(len(user_counts) for user_counts, _ in partition_counts)]),
        counts=counts,
        low=low,
        high=high,
        mean_times=mean_times,
        skipped_count=skipped_count,
        duplicate_count=row_count - int(counts[0].sum()),
        column_names=column_names,
        notes=notes,
    )


def build_rating_matrix(rows: Interactions) -> RatingMatrix:
    """Run all preprocessing steps in this process. It consumes `rows`."""
    users, items, columns, skipped_count = encode_rows(rows)
    check_has_ratings(row_count := len(columns["rating"]), skipped_count)
    store = LocalStore(compress_rows(columns, (len(users), len(items))))
    return assemble_matrix(
        users, items, store, row_count, skipped_count, rows.column_names, rows.notes
    )
