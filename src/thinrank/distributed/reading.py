"""Distributed reading, indexing and sorting of ratings. The driver gets only ids and counts."""

import contextlib
import dataclasses
import functools
import itertools
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import dask
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset

from thinrank.core.arrays import FloatArray, IndexArray, Shape
from thinrank.core.errors import ClusterError, InputError
from thinrank.core.memory import check_memory_fits
from thinrank.distributed.cluster import (
    ClusterStore,
    check_release,
    list_thread_addresses,
    retry_on_worker_loss,
)
from thinrank.distributed.ratings import ClusterRatingMatrix, select_boundaries
from thinrank.io.parsing import convert_parse_errors
from thinrank.io.tabular.cells import CellError, decode_dictionary, to_arrow
from thinrank.io.tabular.datetimes import parse_dates
from thinrank.io.tabular.interactions import NoRowsError, parse_event_times
from thinrank.io.tabular.parquet import ParquetTable, open_dataset
from thinrank.io.tabular.rating_columns import resolve_rating_columns
from thinrank.io.tabular.rating_sources import (
    RatingOptions,
    is_dask_frame,
    open_frame,
    read_long_table,
)
from thinrank.io.tabular.table_source import TableSource
from thinrank.ratings import id_index, preprocessing
from thinrank.ratings.partitions import sum_by_index
from thinrank.ratings.preprocessing import EncodedRows, RawPartition

_MAX_CHUNK_ROWS = 2**20
_FAN_IN = 8

# Creates a task for each chunk of a source, which calls the given function on the chunk's table.
type _TaskFactory = Callable[[Callable[[TableSource], Any]], list[Any]]


# Distinct ids, and the number of rows with each.
type _IdCounts = tuple[id_index.IdIndex, IndexArray]


def _batch_row_groups(dataset: Any, max_rows: int) -> list[list[Any]]:
    """Return lists of consecutive row groups that start within the same `max_rows` rows."""
    groups = [group for file in dataset.get_fragments() for group in file.split_by_row_group()]
    starts = itertools.accumulate((group.row_groups[0].num_rows for group in groups), initial=0)
    batches = itertools.groupby(groups, lambda _: next(starts) // max(max_rows, 1))
    return [[*batch] for _, batch in batches]


def _open_row_groups(groups: list[Any], schema: Any, options: RatingOptions) -> TableSource:
    first = groups[0]
    if not Path(first.path).exists():
        raise ClusterError(
            f"The workers cannot see {first.path}; put it where all can, or fit on one machine."
        )
    dataset = pyarrow.dataset.FileSystemDataset(groups, schema, first.format, first.filesystem)
    name = f"The rows from row group {first.row_groups[0].id} of {first.path} on"
    return ParquetTable(dataset, name, options.parsing)


def _apply_to_table(
    function: Callable[[TableSource], Any], open_table: Callable[..., TableSource], *arguments: Any
) -> Any:
    """Open and process a table in one task, so that raw rows are never stored or transferred."""
    result = function(open_table(*arguments))
    pa.default_memory_pool().release_unused()
    return result


def _split_source(
    source: Any, options: RatingOptions, thread_count: int
) -> tuple[TableSource, _TaskFactory]:
    """Return an empty table with the columns of `source`, and a task factory for its chunks."""
    if is_dask_frame(source):
        read = functools.partial(open_frame, options=options)
        empty: TableSource = read(source._meta)
        loaders: list[tuple[Any, ...]] = [(read, part) for part in source.to_delayed()]
    else:
        dataset = open_dataset(Path(source))
        no_rows = pyarrow.dataset.dataset(dataset.schema.empty_table())
        empty = ParquetTable(no_rows, str(source), options.parsing)
        with convert_parse_errors(source, "Parquet"):
            batches = _batch_row_groups(
                dataset, min(dataset.count_rows() // thread_count, _MAX_CHUNK_ROWS)
            )
        loaders = [
            (functools.partial(_open_row_groups, batch, dataset.schema, options),)
            for batch in batches
        ]
    return empty, lambda function: [
        dask.delayed(functools.partial(_apply_to_table, function, open_table))(*arguments)
        for open_table, *arguments in loaders
    ]


def _list_dates(table: TableSource, index: int) -> list[str]:
    """Return the distinct dates in a column of text, without their times of day."""
    with contextlib.suppress(CellError):  # Reading the rows will name the cell.
        times = parse_event_times(to_arrow(table.read_columns([index])[0]))
        if not isinstance(times, np.ndarray):
            dates = pc.replace_substring_regex(times.dictionary, r"[ T]+\d+:\d.*", "")
            return list(dates.drop_null().unique().to_pylist())
    return []


def _infer_dayfirst(
    client: Any, empty: TableSource, index: int | None, create_tasks: _TaskFactory
) -> tuple[bool | None, list[str]]:
    """Decide the order of day and month once for all chunks. Return it, and any guess."""
    dayfirst, text_types = empty.options.dayfirst, (pa.null(), pa.string(), pa.large_string())
    if index is None or decode_dictionary(empty.read_columns([index])[0]).type not in text_types:
        return dayfirst, []
    lists = client.compute(create_tasks(functools.partial(_list_dates, index=index)), sync=True)
    texts = pa.array(sorted({date for dates in lists for date in dates}), pa.string())
    with contextlib.suppress(CellError):  # A chunk will name the cell.
        if len(texts) and (dates := parse_dates(texts, dayfirst)):
            return dates.dayfirst, [*filter(None, [dates.guess])]
    return dayfirst, []


def _read_chunk(
    table: TableSource, options: RatingOptions, dayfirst: bool | None
) -> EncodedRows | None:
    table.options = dataclasses.replace(table.options, dayfirst=dayfirst)
    try:
        return preprocessing.encode_rows(read_long_table(table, options, with_ratings=True))
    except NoRowsError:
        return None


def _compute_fingerprint(chunk: EncodedRows | None) -> tuple[int, int, int]:
    """Return the number of rows with a rating and without one, and a checksum."""
    if chunk is None:
        return 0, 0, 0
    checksum = len(chunk.users) + len(chunk.items)
    for column in chunk.columns.values():
        checksum = zlib.crc32(column.data, checksum)
    return len(chunk.columns["rating"]), chunk.skipped_count, checksum


def _count_ids(chunk: EncodedRows) -> list[_IdCounts]:
    return [
        (ids, sum_by_index(chunk.columns[role], len(ids)))
        for role, ids in (("user", chunk.users), ("item", chunk.items))
    ]


def _merge_id_counts(chunk_counts: Sequence[_IdCounts]) -> _IdCounts:
    entries = [ids.entries for ids, _ in chunk_counts]
    encoded = [pa.DictionaryArray.from_arrays(np.arange(len(each)), each) for each in entries]
    distinct, codes, _ = id_index.build_id_index(encoded, is_untyped=False)
    counts = np.concatenate([counts for _, counts in chunk_counts])
    return distinct, np.bincount(codes, counts, len(distinct)).astype(np.intp)


def _merge_both_axes(*pairs: list[_IdCounts]) -> list[_IdCounts]:
    return [*map(_merge_id_counts, zip(*pairs, strict=True))]


def _reduce_tree(client: Any, merge: Callable[..., Any], futures: list[Any]) -> Any:
    """Merge `futures` by a tree reduction, since each chunk may hold nearly all the ids."""
    while len(futures) > 1:
        groups = (futures[i : i + _FAN_IN] for i in range(0, len(futures), _FAN_IN))
        futures = [client.submit(merge, *group, pure=False) for group in groups]
    return futures[0]


def _split_by_partition(
    chunk: EncodedRows,
    id_counts: list[_IdCounts],
    fingerprint: tuple[int, int, int],
    boundaries: IndexArray,
) -> list[dict[str, FloatArray]]:
    """Return each partition's rows in input order, with its user indices and global items."""
    if _compute_fingerprint(chunk) != fingerprint:
        raise InputError(
            "The ratings changed between the first read and a reread after a worker was lost; "
            "save them as Parquet, and fit that."
        )
    users, items = (
        merged.get_indices(local.entries).astype(np.int32)
        for local, (merged, _) in zip((chunk.users, chunk.items), id_counts, strict=True)
    )
    partition_indices = (boundaries.searchsorted(users, "right") - 1).astype(
        np.min_scalar_type(len(boundaries))
    )
    users = (users - boundaries[partition_indices]).astype(np.int32)
    partition_indices = partition_indices[chunk.columns["user"]]
    order, blocks = partition_indices.argsort(kind="stable"), []
    for rows in np.split(order, sum_by_index(partition_indices, len(boundaries) - 1).cumsum()[:-1]):
        columns = {role: column[rows] for role, column in chunk.columns.items()}
        blocks.append(columns | {"user": users[columns["user"]], "item": items[columns["item"]]})
    return blocks


def _compress_blocks(blocks: list[dict[str, FloatArray]], shape: Shape) -> RawPartition:
    columns = {role: np.concatenate([block[role] for block in blocks]) for role in blocks[0]}
    return preprocessing.compress_rows(columns, shape)


def _build_partitions(
    client: Any, create_tasks: _TaskFactory, options: RatingOptions, dayfirst: bool | None
) -> tuple[id_index.IdIndex, id_index.IdIndex, ClusterStore, int, int]:
    """Return the arguments of `preprocessing.assemble_matrix` that precede `column_names`."""
    chunks = client.compute(
        create_tasks(functools.partial(_read_chunk, options=options, dayfirst=dayfirst))
    )
    fingerprints = client.gather(client.map(_compute_fingerprint, chunks, pure=False))
    count, skipped_count = (sum(each[i] for each in fingerprints) for i in range(2))
    if not count + skipped_count:
        raise NoRowsError
    preprocessing.check_has_ratings(count, skipped_count)
    used = {chunk: each for chunk, each in zip(chunks, fingerprints, strict=True) if each[0]}
    id_counts = _reduce_tree(client, _merge_both_axes, client.map(_count_ids, [*used], pure=False))
    (users, user_counts), (items, _) = id_counts.result()
    check_memory_fits(
        (count,),
        np.min_scalar_type(len(items)),
        "The model's list of rated items",
        "call factorize on a machine with more",
    )
    boundaries = select_boundaries(client, user_counts)
    blocks = [
        client.submit(
            functools.partial(_split_by_partition, fingerprint=fingerprint, boundaries=boundaries),
            chunk,
            id_counts,
            pure=False,
        )
        for chunk, fingerprint in used.items()
    ]
    shapes = [(int(user_count), len(items)) for user_count in np.diff(boundaries)]
    store = (
        ClusterStore(client, blocks)
        .shuffle_blocks(len(shapes))
        .derive_store(_compress_blocks, shapes)
    )
    return users, items, store, count, skipped_count


def distribute_ratings(client: Any, source: Any, options: RatingOptions) -> ClusterRatingMatrix:
    """Build the rating matrix on a cluster, from a Dask DataFrame or a path to Parquet files."""
    if options.layout == "wide":
        raise InputError("layout='wide' is for one machine; fit without a cluster.")
    thread_count = retry_on_worker_loss(client, lambda: len(list_thread_addresses(client)))
    check_release(client)
    empty, create_tasks = _split_source(source, options, thread_count)
    indices = resolve_rating_columns(empty, options.choices, with_ratings=True)
    dayfirst, notes = retry_on_worker_loss(
        client, lambda: _infer_dayfirst(client, empty, indices.get("time"), create_tasks)
    )
    partitioned = retry_on_worker_loss(
        client, lambda: _build_partitions(client, create_tasks, options, dayfirst)
    )
    names = {role: str(empty.labels[index]) for role, index in indices.items() if empty.has_header}
    return ClusterRatingMatrix(**vars(preprocessing.assemble_matrix(*partitioned, names, notes)))
