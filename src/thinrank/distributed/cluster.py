"""A partition store on Dask workers, with retries after the loss of a worker."""

import copy
import dataclasses
import functools
import logging
import operator
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any, Self

import distributed
import numpy as np
from dask.sizeof import sizeof

from thinrank.core.errors import ClusterError
from thinrank.core.release import VERSION
from thinrank.linalg.batch_loop import map_nested

_WORKER_LOSS_ERRORS = CancelledError, OSError, distributed.KilledWorker
_MAX_ATTEMPTS = 5
_WORKER_TIMEOUT, _POLL_INTERVAL, _SCATTER_TIMEOUT = 600, 0.1, 1  # In seconds.


def check_release(client: Any) -> None:
    """Raise `ClusterError` unless the scheduler and all workers have this version of thinrank."""
    report = client.get_versions(packages=["thinrank"])
    for name, versions in {"scheduler": report["scheduler"], **report["workers"]}.items():
        if (actual := versions["packages"]["thinrank"]) != VERSION:
            raise ClusterError(
                f"The cluster's {name} has {f'thinrank {actual}' if actual else 'no thinrank'}; "
                f"install thinrank {VERSION} on the scheduler and on every worker."
            )


def _get_running_thread_counts(client: Any) -> dict[str, int]:
    return dict(client.sync(client.scheduler.ncores_running))


def _wait_for_running_workers(client: Any) -> dict[str, int]:
    """Wait until a worker joins or resumes, and return the running workers' thread counts."""
    awaited = "a paused worker to resume" if client.nthreads() else "a worker to join"
    logging.getLogger("thinrank").warning("thinrank is waiting for %s.", awaited)
    deadline = time.monotonic() + _WORKER_TIMEOUT
    while time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL)
        if counts := _get_running_thread_counts(client):
            return counts
    if client.nthreads():
        raise ClusterError(
            f"All workers were paused for {_WORKER_TIMEOUT} s; raise their memory_limit or add "
            "workers."
        )
    raise ClusterError(f"No worker joined the cluster in {_WORKER_TIMEOUT} s.")


def list_thread_addresses(client: Any) -> list[str]:
    """Return a running worker's address for each thread. Paused workers accept no data."""
    counts = _get_running_thread_counts(client) or _wait_for_running_workers(client)
    return [address for address, count in counts.items() for _ in range(count)]


def _detach_traceback(error: Exception) -> Exception:
    """Move the traceback to a copy: the client caches `error`, which would keep futures alive."""
    duplicate, error.__traceback__ = copy.copy(error).with_traceback(error.__traceback__), None
    return duplicate


def retry_on_worker_loss[Result](client: Any, run_attempt: Callable[[], Result]) -> Result:
    """Retry after a worker is lost: Dask recomputes its partitions, but not scattered data."""
    for _ in range(_MAX_ATTEMPTS):
        try:
            return run_attempt()
        except (FileNotFoundError, PermissionError) as error:
            reason = str(_detach_traceback(error))
            raise ClusterError(f"The workers cannot read the ratings ({reason}).") from None
        except _WORKER_LOSS_ERRORS as error:
            reason = str(_detach_traceback(error)).split(". ")[0].strip() or type(error).__name__
            if client.status != "running":
                break
        except Exception as error:
            raise _detach_traceback(error) from None
    raise ClusterError(
        f"The cluster lost its scheduler, or keeps losing its workers or the ratings ({reason}); "
        "see its logs, which may show too little memory."
    )


@dataclasses.dataclass(frozen=True)
class TaskArguments:
    """Arguments that Dask transfers as one object, and does not traverse for task keys."""

    positional: tuple[Any, ...] = ()
    keywords: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __sizeof__(self) -> int:
        return int(sizeof(self.positional) + sizeof(self.keywords))


def _require_writable(value: Any) -> Any:
    """Copy deserialized arrays that are read-only or unaligned, which the kernels reject."""
    return np.require(value, requirements=["A", "W"]) if isinstance(value, np.ndarray) else value


def _call_with_arguments(
    function: Callable[..., Any], partition: Any, *bundles: TaskArguments
) -> Any:
    args = partition, *(value for bundle in bundles for value in bundle.positional)
    kwargs = {
        name: map_nested(_require_writable, value)
        for bundle in bundles
        for name, value in bundle.keywords.items()
    }
    with np.errstate(all="ignore"):  # The driver checks for overflow.
        return function(*map_nested(_require_writable, args), **kwargs)


def _create_task_key(name: str) -> str:
    return f"{name.strip('_')}-{uuid.uuid4().hex}"


def submit_task(
    client: Any, address: str, function: Callable[..., Any], partition: Any, *bundles: Any
) -> Any:
    """Submit `function` with a partition and `TaskArguments`, preferably to `address`."""
    return client.submit(
        functools.partial(_call_with_arguments, function),
        *(partition, *bundles),
        key=_create_task_key(function.__name__),
        workers=[address],
        allow_other_workers=True,
    )


def _is_direct_transfer(client: Any) -> bool:
    """Bypassing the scheduler halves the traffic, but only local workers are surely reachable."""
    setting = client.direct_to_workers
    return (
        isinstance(client.cluster, distributed.LocalCluster) if setting is None else bool(setting)
    )


def gather_results(client: Any, futures: list[Any]) -> list[Any]:
    """Return the results of futures, or of lists of futures, and release the futures."""
    try:
        return list(client.gather(futures, direct=_is_direct_transfer(client)))
    finally:  # After an error, Dask's own frames would keep the futures and their dependencies.
        for future in distributed.futures_of(futures):
            future.release()


def scatter_arguments(client: Any, address: str, bundle: TaskArguments) -> Any:
    """Send `bundle` to a worker and return its future, which keeps it out of the task graph."""
    options = {"hash": False, "direct": _is_direct_transfer(client), "timeout": _SCATTER_TIMEOUT}
    try:
        try:
            return client.scatter(bundle, workers=[address], **options)
        except TimeoutError:  # `address` has paused since it was selected.
            return client.scatter(bundle, workers=list_thread_addresses(client), **options)
    except KeyError:
        raise ConnectionError(f"the worker at {address} is gone") from None


def select_items(client: Any, futures: Sequence[Any], index: int) -> list[Any]:
    """Return a future of item `index` of each future's list."""
    return list(
        client.map(
            operator.itemgetter(index), futures, key=[_create_task_key("item") for _ in futures]
        )
    )


@dataclasses.dataclass(frozen=True)
class ClusterStore:
    """A `PartitionStore` of futures, balanced over the threads of the running workers."""

    client: Any
    futures: Sequence[Any]

    def assign_workers(self) -> list[str]:
        """Return the address of the worker for each partition."""
        threads, count = list_thread_addresses(self.client), len(self.futures)
        return [threads[k * len(threads) // count] for k in range(count)]

    def map_partitions(
        self, function: Callable[..., Any], *arguments: Sequence[Any], **shared: Any
    ) -> list[Any]:
        """Return the result of `function` for each partition."""
        client = self.client

        def run_attempt() -> list[Any]:
            addresses, tasks = self.assign_workers(), []
            # The other workers fetch the shared arguments from the first.
            shared_future = scatter_arguments(client, addresses[0], TaskArguments(keywords=shared))
            for address, partition, *items in zip(addresses, self.futures, *arguments, strict=True):
                bundle = (
                    scatter_arguments(client, address, TaskArguments((*items,)))
                    if items
                    else TaskArguments()
                )
                tasks.append(
                    submit_task(client, address, function, partition, bundle, shared_future)
                )
            return gather_results(client, tasks)

        return retry_on_worker_loss(client, run_attempt)

    def derive_store(
        self, function: Callable[..., Any], *arguments: Sequence[Any], **shared: Any
    ) -> Self:
        """Return a store of the results. Arguments stay in the graph, for recomputation."""
        futures = [
            submit_task(self.client, address, function, partition, TaskArguments((*items,), shared))
            for address, partition, *items in zip(
                self.assign_workers(), self.futures, *arguments, strict=True
            )
        ]
        return type(self)(self.client, futures)

    def shuffle_blocks(self, count: int) -> Self:
        """Shuffle all to all: from lists of `count` blocks, list block k of every partition.

        The blocks are transferred by `derive_store`, which must be the next call.
        """
        return type(self)(
            self.client, [select_items(self.client, self.futures, k) for k in range(count)]
        )
