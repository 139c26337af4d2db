"""The training loop: minibatch gradient descent with early stopping on a held-out set.

References
----------
Loshchilov and Hutter (2017), "SGDR: Stochastic gradient descent with warm restarts", for the
cosine schedule.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from thinrank.core.arrays import cast_like
from thinrank.core.errors import DivergenceError
from thinrank.core.progress import Progress
from thinrank.networks.architectures import Parameters, map_fields
from thinrank.networks.on_device import CudaGraphCache, should_use_cuda_graph
from thinrank.training.config import TRAINER_CONFIG as CONFIG
from thinrank.training.dataset import Dataset
from thinrank.training.optimizers import Adam, FullMatrixAdam
from thinrank.training.shards import run_sharded

_VALIDATION_CHUNK_SIZE = 1024


class Stage[Architecture: Parameters](NamedTuple):
    """One run of an optimizer."""

    name: str
    build_network: Callable[[], Architecture]
    """Builds the network from the optimizer's variables."""
    optimizer: Adam | FullMatrixAdam
    batch_size: int
    log_loss: bool = True
    """Minimize log MSE, whose gradient norm is independent of the units and the error level."""
    max_stalled_validations: float = math.inf
    """The stage ends after this many consecutive validations without improvement."""
    min_improvement: float = 0.0
    """The relative decrease in validation MSE that a network needs to replace the best."""
    fold_overrides: Sequence[dict[str, Tensor]] = ()
    """For cross-fitting: for each fold, the fields of the network as fitted without that fold."""


def compute_mean_square(values: Tensor) -> Tensor:
    """Return the mean of the squared magnitudes."""
    flat = values.reshape(-1)
    return torch.vdot(flat, flat).real / len(flat)


def compute_weight_rms(weights: Tensor) -> float:
    """Return the root mean square without overflow. It is the unit of weight updates."""
    peak = float(weights.abs().max())
    return peak * float(torch.linalg.vector_norm(weights / peak)) / math.sqrt(weights.numel())


class Trainer[Architecture: Parameters]:
    """Runs stages within `max_steps` in total. `best` is always a complete, validated network."""

    def __init__(
        self,
        dataset: Dataset,
        initial: Architecture,
        max_steps: int,
        report_progress: Callable[[Progress], object],
    ) -> None:
        self.dataset, self.step_count = dataset, 0
        self._max_steps, self._report_progress = max_steps, report_progress
        self._data_mean_square = float(compute_mean_square(dataset.validation[1]))
        self.best = map_fields(lambda array: cast_like(array, dataset.matrices), initial)
        self.best_mse = self.compute_validation_mse(self.best)

    @property
    def relative_error(self) -> float:
        """The best validation RMSE over the data's RMS, at most 1."""
        mean_square = self._data_mean_square
        return math.sqrt(self.best_mse / mean_square) if self.best_mse < mean_square else 1.0

    @torch.no_grad()
    def compute_validation_mse(self, network: Architecture) -> float:
        """Return the MSE on the held-out examples, or infinity if it is not finite."""
        measurements, matrices = (
            tensor.split(_VALIDATION_CHUNK_SIZE) for tensor in self.dataset.validation
        )
        total = sum(
            float(compute_mean_square(network.run(values, self.dataset.operator) - truth))
            * len(truth)
            for values, truth in zip(measurements, matrices, strict=True)
        )
        return total / sum(map(len, matrices)) if math.isfinite(total) else math.inf

    def update_best(self, network: Architecture, min_improvement: float = 0.0) -> float:
        """Keep `network` if it improves on the best, and return its validation MSE."""
        mse = self.compute_validation_mse(network)
        if mse < self.best_mse * (1 - min_improvement):
            self.best, self.best_mse = map_fields(lambda x: x.detach().clone(), network), mse
        return mse

    def run_weight_rounds(
        self,
        create_stage: Callable[[Architecture, int], Stage[Architecture]],
        get_learning_rate: Callable[[], float],
        batch_size: int | None,
    ) -> None:
        """Train the dense weights with warm restarts from the best network, until a plateau."""
        default_size = int(
            np.clip(len(self.dataset.matrices) // 8, *CONFIG.weight_batch_size_range)
        )
        for steps in CONFIG.weight_round_steps:
            previous_mse, stage = self.best_mse, create_stage(self.best, batch_size or default_size)
            self.run_cosine_schedule(stage, get_learning_rate(), steps)
            if self.best_mse >= CONFIG.weight_round_mse_ratio * previous_mse:
                return

    def run_cosine_schedule(self, stage: Stage[Architecture], peak_rate: float, steps: int) -> None:
        """Run `stage` with linear warmup and cosine annealing of the learning rate."""
        indices = np.arange(min(steps, self._max_steps - self.step_count))
        warmup = np.minimum((indices + 1) / CONFIG.warmup_steps, 1)
        schedule = warmup * (1 + np.cos(np.pi * indices / max(len(indices), 1))) / 2
        self.run_stage(stage, (peak_rate * schedule).tolist())

    def run_stage(self, stage: Stage[Architecture], learning_rates: Iterable[float]) -> None:
        """Take one step per learning rate, until `max_steps` or early stopping."""
        step = stalled_count = 0
        graph_cache, remaining_steps = CudaGraphCache(), self._max_steps - self.step_count
        for step, rate in zip(range(1, remaining_steps + 1), learning_rates, strict=False):
            self._take_step(stage, rate, graph_cache)
            if step % CONFIG.validation_interval == 0:
                stalled_count = 0 if self._validate_stage(stage) else stalled_count + 1
                if stalled_count >= stage.max_stalled_validations:
                    return
        if step % CONFIG.validation_interval:
            self._validate_stage(stage)

    def _take_step(
        self, stage: Stage[Architecture], learning_rate: float, graph_cache: CudaGraphCache
    ) -> None:
        fold = fold_mask = None
        if fold_count := len(stage.fold_overrides):
            fold = self.step_count % fold_count
            fold_mask = self.dataset.create_fold_mask(fold, fold_count)
        batch = self.dataset.sample_batch(stage.batch_size, fold_mask)
        differentiate = functools.partial(self._compute_loss_and_gradients, stage, fold)
        if should_use_cuda_graph(self.dataset.operator, batch[0]):
            loss, *gradients = graph_cache.run_function(fold, differentiate, *batch)
        else:
            loss, *gradients = differentiate(*batch)
        self.step_count += 1
        if not math.isfinite(loss.item() + sum(abs(g.sum().item()) for g in gradients)):
            raise self._create_divergence_error("the loss or its gradient is not finite")
        stage.optimizer.step(gradients, learning_rate)

    def _compute_loss_and_gradients(
        self, stage: Stage[Any], fold: int | None, measurements: Tensor, matrices: Tensor
    ) -> tuple[Tensor, ...]:
        network = stage.build_network()._replace(
            **{} if fold is None else stage.fold_overrides[fold]
        )
        loss = compute_mean_square(
            run_sharded(network, measurements, self.dataset.operator) - matrices
        )
        if stage.log_loss:  # The offsets, near float32's eps² and tiny, allow for an exact fit.
            loss = torch.log(loss + 1e-14 * self._data_mean_square + 1e-37)
        gradients = torch.autograd.grad(loss, stage.optimizer.variables, materialize_grads=True)
        return loss.detach(), *gradients

    def _validate_stage(self, stage: Stage[Architecture]) -> bool:
        """Validate the current network and report progress. Return whether it is the new best."""
        previous_mse, mean_square = self.best_mse, self._data_mean_square
        mse = self.update_best(stage.build_network(), stage.min_improvement)
        if not mse <= CONFIG.divergence_ratio * max(self.best_mse, mean_square) < math.inf:
            raise self._create_divergence_error(
                f"the validation MSE is {mse / mean_square:.3g} times the data's mean square"
            )
        self._report_progress(Progress(stage.name, self.step_count, self.best_mse))
        return self.best_mse < previous_mse

    def _create_divergence_error(self, reason: str) -> DivergenceError:
        return DivergenceError(
            f"Training diverged at step {self.step_count} ({reason}); "
            "lower the learning rate or delta."
        )
