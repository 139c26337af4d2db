"""The one procedure behind `Result.reliable` and `Result.error_estimate`.

1. Check that the estimate can be validated: by a test of uniqueness if the fit is exact, and on
   held-out measurements otherwise. The first check that a problem fails is its reason.
2. If the fit is not exact, check that its error is under half of the data's standard deviation.
3. Report that error. If step 1 failed, a model may report a more cautious one.

Each step runs on first access, for a whole batch, and only for the problems that need it.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from thinrank.core.arrays import BoolArray, FloatArray
from thinrank.core.threads import serial_blas
from thinrank.diagnostics.config import DIAGNOSTICS_CONFIG
from thinrank.diagnostics.reasons import Check, Reason


class Diagnostics(ABC):
    """The procedure for a batch. A subclass supplies its model's checks and error estimates."""

    is_noisy: BoolArray = np.zeros(1, bool)
    """For each problem, whether step 2 applies."""

    @abstractmethod
    def generate_checks(self) -> Iterator[Check]:
        """Yield the checks of step 1, cheapest first. It is not resumed once all have failed."""

    @abstractmethod
    def estimate_noise_error(self, selected: BoolArray) -> FloatArray:
        """Estimate the RMSE of an unknown entry, if the model is right. Zero if not `selected`."""

    def estimate_holdout_error(self, selected: BoolArray) -> FloatArray:
        """Estimate the RMSE of the `selected` problems, even if the model is wrong."""
        return np.asarray(self.estimate_noise_error(selected)[selected])

    def compute_signal_scale(self) -> FloatArray | float:
        """Compute the magnitude to which step 2 compares the error."""
        return 1.0

    @functools.cached_property
    def _outcome(self) -> tuple[BoolArray, str, FloatArray]:
        """Which problems pass, the message of the first that fails, and the errors of step 2."""
        passed, errors = np.ones(len(self.is_noisy), bool), np.zeros(len(self.is_noisy))
        messages: dict[int, str] = {}

        def generate_all_checks() -> Iterator[Check]:
            yield from self.generate_checks()
            if (selected := passed & self.is_noisy).any():
                errors[:] = self.estimate_noise_error(selected)
                relative, limit = (
                    errors / self.compute_signal_scale(),
                    DIAGNOSTICS_CONFIG.max_error_fraction,
                )
                is_large = selected & ~(relative < limit)
                yield Reason.LARGE_ERROR, is_large, {"error": relative, "limit": limit}

        checks = generate_all_checks()
        with serial_blas, np.errstate(all="ignore"):
            while passed.any() and (check := next(checks, None)):
                reason, applies, values = check
                if (failed := passed & applies).any():
                    index = int(failed.argmax())
                    fields = {name: v[index] if np.ndim(v) else v for name, v in values.items()}
                    messages[index] = reason.value.format(**fields)
                    passed[failed] = False
        return passed, messages[min(messages)] if messages else "", errors

    @property
    def reliable(self) -> BoolArray:
        """Whether each problem passes every check."""
        return self._outcome[0]

    @property
    def is_validated(self) -> bool:
        """Whether step 1 passes for the entries that the data determines."""
        with serial_blas, np.errstate(all="ignore"):
            checks = (check for check in self.generate_checks() if check[0] != Reason.DISCONNECTED)
            return not any(np.any(applies) for _, applies, _ in checks)

    @property
    def unreliable_reason(self) -> str:
        """The message for the first problem that is not reliable; empty if there is none."""
        return self._outcome[1]

    def estimate_error(self) -> FloatArray:
        """Run step 3."""
        reliable, _, noisy_errors = self._outcome
        errors = noisy_errors.copy()
        with serial_blas, np.errstate(all="ignore"):
            if (remaining := reliable & ~self.is_noisy).any():
                errors[remaining] = self.estimate_noise_error(remaining)[remaining]
            if not reliable.all():
                errors[~reliable] = self.estimate_holdout_error(~reliable)
        return errors

    @functools.cached_property
    def error(self) -> FloatArray:
        """The RMSE of an unknown entry of each problem, in the data's units."""
        return self.estimate_error()

    @property
    def noise_std(self) -> FloatArray:
        """The standard deviation of the noise on one measurement of each problem, or NaN."""
        return np.full(len(self.is_noisy), np.nan)

    @property
    def column_errors(self) -> FloatArray:
        """For one completed matrix, `error` in each column. NaN where no entry is imputed.

        A model whose error does not vary by column returns one value for all.
        """
        return self.error

    @property
    def column_reliable(self) -> BoolArray:
        """Likewise `reliable` for each column that has imputed entries."""
        return self.reliable

    @property
    def entry_errors(self) -> FloatArray:
        """The error of each entry, in a shape that the model's `Estimate` can expand."""
        return self.error[:, None, None]
