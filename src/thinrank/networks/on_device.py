"""Inference on a GPU. Small batches are bound by kernel launches, and a CUDA graph needs one."""

import contextlib
import functools
import gc
import math
import os
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator

import torch
from torch import Tensor

from thinrank.core.extras import disable_autocast
from thinrank.core.threads import is_single_threaded
from thinrank.linalg.jacobi_spectrum import is_jacobi_supported
from thinrank.networks.architectures import Parameters
from thinrank.operators import Dense, Entries, Operator
from thinrank.operators.entries import VaryingEntries

type TensorFunction = Callable[..., tuple[Tensor, ...]]

_CALLS_BEFORE_CAPTURE = 2
_MAX_CACHED_GRAPHS = 8
_CHUNK_ENTRIES = 2**24  # Bounds the memory use.
_MAX_BATCH_ENTRIES = 2**21  # Larger batches amortize launches, and their graphs use much memory.
_lock = threading.Lock()  # A graph has one set of inputs, and captures must not overlap.
_graphs_by_stream: defaultdict[torch.cuda.Stream, weakref.WeakSet[torch.cuda.CUDAGraph]] = (
    defaultdict(weakref.WeakSet)
)


def should_use_cuda_graph(operator: Operator, measurements: Tensor) -> bool:
    """Return whether the batch is small and its forward pass never synchronizes with the host."""
    return (
        type(operator) in (Dense, Entries, VaryingEntries)
        and len(measurements) * math.prod(operator.shape) <= _MAX_BATCH_ENTRIES
        and is_jacobi_supported(operator.shape, measurements.device)
        and os.environ.get("THINRANK_CUDA_GRAPHS") != "0"
    )


@functools.cache
def _get_capture_stream(stream: torch.cuda.Stream) -> torch.cuda.Stream:
    """Return the side stream for captures. Graphs that share memory must replay on one stream."""
    return torch.cuda.Stream(stream.device)


@contextlib.contextmanager
def _capture_graph(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> Iterator[None]:
    """Capture into the memory pool that all graphs of `stream` share.

    They replay sequentially and keep no state, so their allocations can overlap. cuBLAS's workspace
    must be in the pool too, because PyTorch frees it with any one graph while others still use it.
    """
    pool_owner = next(iter(_graphs_by_stream[stream]), None)
    if pool_owner is None:
        torch.cuda.empty_cache()  # Nothing else frees the pool of deleted graphs.
    with contextlib.ExitStack() as cleanup:
        if gc.isenabled():  # Collecting another graph now would invalidate the capture.
            gc.disable()
            cleanup.callback(gc.enable)
        cleanup.enter_context(torch.cuda.stream(_get_capture_stream(stream)))
        graph.capture_begin(
            pool_owner.pool() if pool_owner else None, capture_error_mode="thread_local"
        )
        cleanup.callback(graph.capture_end)
        yield
    _graphs_by_stream[stream].add(graph)


class _CapturedGraph:
    def __init__(self, function: TensorFunction, inputs: tuple[Tensor, ...]) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._function = function  # It owns tensors that the graph reads.
        self._inputs = [tensor.clone() for tensor in inputs]
        function(*self._inputs)  # Libraries initialize each thread at first use.
        with _capture_graph(self._graph, torch.cuda.current_stream(inputs[0].device)):
            self._outputs = function(*self._inputs)

    def __call__(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        for static_input, tensor in zip(self._inputs, inputs, strict=True):
            static_input.copy_(tensor)
        self._graph.replay()
        return tuple(tensor.clone() for tensor in self._outputs)


class CudaGraphCache:
    """Captures a CUDA graph for each frequently repeated call, and replays it."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, _CapturedGraph] = {}
        self._recent_keys: deque[Hashable] = deque(
            maxlen=_MAX_CACHED_GRAPHS * (_CALLS_BEFORE_CAPTURE + 1)
        )

    def run_function(
        self, name: Hashable, function: TensorFunction, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        """Return `function(*inputs)`. Equal `name`s must mean the same work on the same memory."""
        key = (
            name,
            *((tensor.shape, tensor.dtype) for tensor in inputs),
            torch.cuda.current_stream(inputs[0].device),
            torch.backends.cuda.matmul.fp32_precision,
        )
        with _lock:
            if key not in self._graphs and self._should_capture(key):
                self._graphs[key] = _CapturedGraph(function, inputs)
            if key in self._graphs:
                return self._graphs[key](inputs)
        return function(*inputs)

    def _should_capture(self, key: Hashable) -> bool:
        """Count a call with `key`, and return whether to capture it."""
        if len(self._graphs) == _MAX_CACHED_GRAPHS:  # Eviction would cost more than it saves.
            return False
        self._recent_keys.append(key)
        # During a capture, random sampling or synchronization on another thread would raise.
        return self._recent_keys.count(key) > _CALLS_BEFORE_CAPTURE and is_single_threaded()


# Graphs live as long as their model, but outside it, because they cannot be copied or pickled.
_graph_caches: weakref.WeakKeyDictionary[object, CudaGraphCache] = weakref.WeakKeyDictionary()


@torch.inference_mode(False)  # Capturing in that mode would break every later graph outside it.
@torch.no_grad()
def run_on_device(
    model: object,
    cast_parameters: Callable[[Tensor], Parameters],
    operator: Operator,
    measurements: Tensor,
    device: torch.device,
) -> Tensor:
    """Run the network of `model` on `device`. The result is on the device of `measurements`."""

    def run_chunk(chunk: Tensor) -> Tensor:
        network = cast_parameters(chunk)
        if should_use_cuda_graph(operator, chunk):
            graph_cache = _graph_caches.setdefault(model, CudaGraphCache())
            attempt = graph_cache.run_function(
                operator, lambda inputs: network.attempt(inputs, operator), chunk
            )
        else:
            attempt = network.attempt(chunk, operator)
        matrices: Tensor = network.safeguard(attempt, chunk, operator)
        return matrices

    chunk_size = max(_CHUNK_ENTRIES // math.prod(operator.shape), 1)
    with disable_autocast(device):
        if len(measurements) <= chunk_size:
            return run_chunk(measurements.to(device)).to(measurements.device).contiguous()
        output = measurements.new_empty((len(measurements), *operator.shape))
        for chunk, output_chunk in zip(
            measurements.split(chunk_size), output.split(chunk_size), strict=True
        ):
            output_chunk.copy_(run_chunk(chunk.to(device)))
        return output
