"""Error metrics of a model on known matrices, and the record of its training."""

import dataclasses

from thinrank.core.arrays import FloatArray, compute_rms


@dataclasses.dataclass(frozen=True)
class Score:
    """The errors of a set of recovered matrices.

    Attributes
    ----------
    count : int
        The number of matrices.
    mse : float
        The mean squared error per entry, in the data's units squared.
    relative_error : float
        ‖recovered - true‖ / ‖true‖ over the whole set.
    misfit : float
        The mean relative residual: see `Model.misfits`.
    """

    count: int
    mse: float
    relative_error: float
    misfit: float


@dataclasses.dataclass(frozen=True)
class TrainingRecord:
    """The settings and the outcome of a call to `thinrank.train`.

    Attributes
    ----------
    recipe : {"fast", "paper"}
        As passed to `train`.
    examples : int
        The number of examples, including the held-out ones.
    noise : float
        The standard deviation of the measurement noise in training.
    seed : int
        As passed to `train`.
    steps : int
        The number of gradient steps taken.
    interrupted : bool
        Whether a KeyboardInterrupt ended training.
    validation : Score
        The score on the held-out examples, which no gradient step used.
    """

    recipe: str
    examples: int
    noise: float
    seed: int
    steps: int
    interrupted: bool
    validation: Score


def compute_overall_rms(stack: FloatArray) -> float:
    """Return the root mean square of all entries."""
    return float(compute_rms(compute_rms(stack).astype(float)[None])[0])
