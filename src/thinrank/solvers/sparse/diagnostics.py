"""The diagnostics of a low-rank fit to one matrix's entries."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from thinrank.core.arrays import BoolArray, FloatArray, IndexArray, compute_rms
from thinrank.core.checks import create_generator
from thinrank.core.threads import serial_blas
from thinrank.diagnostics.config import DIAGNOSTICS_CONFIG
from thinrank.diagnostics.identifiability import check_uniqueness, estimate_null_space_fraction
from thinrank.diagnostics.procedure import Diagnostics
from thinrank.diagnostics.reasons import Check, Reason
from thinrank.diagnostics.tangent_space import NOISE_STREAM, estimate_noise_mse
from thinrank.linalg.factored import compute_thin_svd
from thinrank.solvers.base import Problem
from thinrank.solvers.measurement_model import count_model_dof
from thinrank.solvers.sparse.config import VALIDATION_CONFIG as CONFIG
from thinrank.solvers.sparse.fit import FactoredFit, compute_mean_square
from thinrank.solvers.sparse.mask_spectrum import MaskSpectrum
from thinrank.solvers.sparse.observed_matrix import ObservedMatrix
from thinrank.solvers.sparse.scaling import ColumnScaling, compute_column_stds
from thinrank.solvers.sparse.validation import (
    Refitter,
    Validation,
    validate_by_refitting,
)
from thinrank.solvers.sparse.variable_projection import SparseTangentSpace
from thinrank.solvers.sparse.variance import (
    EntryVariances,
    estimate_dependence_variances,
    fit_variances,
)
from thinrank.tables.column_statistics import count_required_entries


def _pool_columns(values: FloatArray, counts: IndexArray) -> FloatArray:
    """Compute the RMS of the columns' `values`, weighted by `counts`, with shape (1,)."""
    if not len(counts):
        return np.array([np.nan])
    return compute_rms((values * np.sqrt(counts / max(counts.mean(), 1e-300)))[None])


class SparseDiagnostics(Diagnostics):
    """An exact fit is tested for uniqueness, and any other on held-out entries.

    Parameters
    ----------
    problem : Problem
        Its data is the `ObservedMatrix`.
    fit : FactoredFit
        Of the entries under `scaling`. Private members are in those units.
    refit : callable
        Fits a part of the same scaled entries.
    """

    def __init__(
        self, problem: Problem, fit: FactoredFit, scaling: ColumnScaling, refit: Refitter
    ) -> None:
        self.observed: ObservedMatrix = problem.data
        self._problem, self._centered_fit, self._scaling, self._refit = problem, fit, scaling, refit
        self.fit = scaling.restore_offsets(fit, problem.mse_tolerance)
        self.is_noisy = np.array([not fit.is_exact])
        self._model_dof = count_model_dof(self.fit.rank, self.observed.entries.shape)

    @property
    def is_verified_exact(self) -> bool:
        """Whether the fit is exact, with residual degrees of freedom or at the lowest rank."""
        is_overdetermined = len(self.observed.values) > self._model_dof
        return self.fit.is_exact and (
            is_overdetermined or self.fit.rank <= 1 < min(self.observed.shape)
        )

    @functools.cached_property
    def has_gaussian_residual(self) -> bool:
        """Whether the residual's kurtosis is within four standard errors of the limit."""
        squares = np.abs(self._compute_residuals()) ** 2
        kurtosis = compute_mean_square(squares) / (squares.mean() ** 2 + 1e-300)
        return bool(kurtosis < CONFIG.max_kurtosis + 4 * math.sqrt(24 / len(squares)))

    def generate_checks(self) -> Iterator[Check]:
        fit, entries, model_dof = self.fit, self.observed.entries, self._model_dof
        count, undetermined_count = len(entries), self.observed.undetermined_count
        values = {"rank": fit.rank, "count": count, "model_dof": model_dof}
        yield Reason.NO_MEASUREMENTS, count == 0, values
        reason = fit.termination_reason
        yield Reason.TERMINATED, bool(reason), {"termination_reason": reason}
        yield Reason.NO_RESIDUAL_DOF, fit.is_exact and count <= model_dof, values
        yield Reason.DISCONNECTED, undetermined_count > 0, {"count": undetermined_count}
        if not fit.is_exact:
            yield from self._generate_validation_checks()
            return
        rows, cols = (
            np.count_nonzero(axis.entry_counts < fit.rank) for axis in (entries.rows, entries.cols)
        )
        yield Reason.UNDERSAMPLED, rows + cols > 0, values | {"rows": rows, "columns": cols}
        if fit.rank:
            yield check_uniqueness(self._null_space_fractions.max(), fit.rank)

    def _generate_validation_checks(self) -> Iterator[Check]:
        count, limit = len(self.observed.values), CONFIG.min_entry_count
        yield Reason.TOO_FEW_ENTRIES, count < limit, {"count": count, "limit": limit}
        if count < CONFIG.min_oversampling * self._model_dof:
            # A few rows are then unconverged, and their entries cannot show how wrong they are.
            yield Reason.STALLED, not self.has_gaussian_residual, {"ratio": count / self._model_dof}
        if noise := self._problem.noise:
            ratio = self.noise_std / noise
            is_large = ratio > DIAGNOSTICS_CONFIG.max_noise_ratio
            yield Reason.EXCEEDS_NOISE, is_large, {"ratio": ratio, "noise": noise}
        if not self._mask_spectrum.is_random:
            yield check_uniqueness(*self._shared_null_space)
            unvalidated = self._dependence_variances.sum_columns(self.observed.entries).sum()
            fraction = unvalidated / self._variances[0].sum_columns(self.observed.entries).sum()
            yield Reason.NOT_VALIDATED, fraction > 0.5, {"fraction": fraction}

    def _compute_residuals(self) -> FloatArray:
        fit = self._centered_fit
        return self._scaling.scale_entries().compute_residuals(fit.left, fit.right)

    def _create_tangent_space(self, rank: int) -> SparseTangentSpace:
        """Linearize at the leading singular vectors, where all components have one magnitude."""
        fit = self.fit.transpose_if(self.observed.entries.is_wide)
        left, _, right = compute_thin_svd(fit.left, fit.right)
        entries = self.observed.entries.transpose_if_wide()
        return SparseTangentSpace(entries, left[:, :rank], right[:rank].T)

    @functools.cached_property
    def _null_space_fractions(self) -> FloatArray:
        """One for each row and each column, of the transpose if the matrix is wide."""
        space = self._create_tangent_space(self.fit.rank)
        return estimate_null_space_fraction(space, CONFIG.null_space_tolerance, self._problem.seed)

    @functools.cached_property
    def _shared_null_space(self) -> tuple[float, int]:
        """The median row's null space fraction at a rank that most rows determine, and that rank.

        It is large if blocks of the mask share too few rows or columns.
        """
        low_count = self.observed.entries.low_entry_count
        rank = min(self.fit.rank, CONFIG.max_uniqueness_rank, low_count // 2)
        if rank < 2 or not self._mask_spectrum.has_small_gap:
            return 0.0, rank
        space, tolerance = self._create_tangent_space(rank), CONFIG.null_space_tolerance**0.7
        fractions = estimate_null_space_fraction(space, tolerance, self._problem.seed)
        return float(np.median(fractions)), rank

    def _probe_exact_fit(self) -> EntryVariances:
        """Add the null space of each row and column to the propagated convergence error."""
        space, residuals = self._create_tangent_space(self.fit.rank), self._compute_residuals()
        (rows, cols), count = space.entries.shape, len(residuals)

        def propagate_noise(noise: FloatArray, tolerance: float = 1e-3) -> FloatArray:
            return space.compute_squared_norms(space.solve_least_squares(noise, tolerance))

        # The residual may lie along the weak directions of the fit, or be random.
        noise_std = math.sqrt(compute_mean_square(residuals) * count / self._model_dof)
        probe_count = min(math.ceil(CONFIG.probed_entry_count / count), CONFIG.max_probe_count)
        rng = create_generator(self._problem.seed, NOISE_STREAM)
        random = estimate_noise_mse(propagate_noise, 0 * residuals, noise_std, probe_count, rng)
        variances = max(random, propagate_noise(residuals), key=np.sum)
        variances /= np.repeat([cols, rows], [rows, cols])
        fractions = self._null_space_fractions.clip(max=1)
        fractions *= fractions > DIAGNOSTICS_CONFIG.max_null_space_fraction
        # An undetermined direction mixes the components, and the weakest of them limits its size.
        powers = compute_thin_svd(self.fit.left, self.fit.right)[1] ** 2 / (rows * cols)
        # That does not hold if most rows are undetermined, since weak components are then spurious.
        power = powers.sum() if np.median(fractions) else len(powers) / np.mean(1 / powers)
        variances += fractions**2 * power
        left = np.column_stack([variances[:rows], np.ones(rows)])
        right = np.column_stack([np.ones(cols), variances[rows:]])
        return EntryVariances(*(left, right)[:: -1 if self.observed.entries.is_wide else 1])

    @functools.cached_property
    def _mask_spectrum(self) -> MaskSpectrum:
        return MaskSpectrum.from_entries(self.observed.entries)

    @functools.cached_property
    def _validation(self) -> tuple[EntryVariances, Validation]:
        """The model of the variances, and its held-out residuals."""
        entries, fit, spectrum = (
            self._scaling.scale_entries(),
            self._centered_fit,
            self._mask_spectrum,
        )
        model, variances = fit_variances(entries, fit, spectrum)
        if fit.holdout_residuals is not None and spectrum.is_random:
            return model, Validation(fit.holdout_residuals, variances)
        rng = create_generator(self._problem.seed, "held out")
        return model, validate_by_refitting(entries, fit, self._refit, spectrum, rng)

    @functools.cached_property
    def _dependence_variances(self) -> EntryVariances:
        return estimate_dependence_variances(self.fit, self._mask_spectrum)

    def _estimate_ambiguity(self) -> EntryVariances:
        """Estimate the error between distant regions of the mask, if other fits are as good."""
        entries, spectrum = self.observed.entries, self._mask_spectrum
        model, validation = self._validation
        # Refits that disagree by more than the model predicts have reached other local minima.
        predicted = model.sum_columns(None).sum() / math.prod(entries.shape) * validation.mse_ratio
        excess = max(validation.instability - predicted, 0)
        if self._shared_null_space[0] > DIAGNOSTICS_CONFIG.max_null_space_fraction:
            excess = max(excess, 0.5)  # Half of the entries, of unit mean square, are unknown.
        is_slowest = np.arange(len(spectrum.values)) == len(spectrum.values) - 1
        return EntryVariances(*spectrum.factor_distances(excess / 2 * is_slowest))

    def _estimate_tail_fraction(self, noise_variance: float) -> float:
        """Estimate the part of the residual variance that is the matrix's own weak components.

        A spectrum that continues down to the detection limit is extrapolated as 1/k.
        """
        fit, entries = self._centered_fit, self.observed.entries
        if noise := self._problem.noise:
            return max(1 - (noise / self._scaling.scales[0]) ** 2 / noise_variance, 0)
        if self._problem.noise == 0 or not fit.rank:
            return float(self._problem.noise == 0)
        ratios = compute_thin_svd(fit.left, fit.right)[1] ** 2 / math.prod(entries.shape)
        ratios /= noise_variance
        snr = ratios[-1] * len(entries) / sum(entries.shape)
        middle = fit.rank // 2
        tail = ratios[middle] * (middle + 1) ** 2 / fit.rank
        return float(min(tail, 1) / (1 + (snr / CONFIG.detection_snr) ** 4))

    @functools.cached_property
    def _variances(self) -> tuple[EntryVariances, float]:
        """The mean squared errors, and the factor that turns their roots into `std`."""
        entries = self.observed.entries
        if not (self.fit.rank or self.is_noisy[0]):
            return EntryVariances(*(np.zeros((length, 1)) for length in entries.shape)), 1.0
        with serial_blas, np.errstate(all="ignore"):
            if self.fit.is_exact and len(entries) > self._model_dof:
                return self._probe_exact_fit(), 1.0
            model, validation = self._validation
            if not len(validation.residuals):  # The data's own mean square is all that is known.
                return EntryVariances(*(np.ones((length, 1)) for length in entries.shape)), 1.0
            left, ratio = model.left * validation.mse_ratio, validation.mse_ratio
            std_ratio = validation.compute_std_ratio() / ratio**0.5
            if not self._problem.is_completion:  # The noise drops out of the first term.
                variance = self._centered_fit.estimate_noise_variance(self._scaling.scale_entries())
                noise_variance = variance * (1 - self._estimate_tail_fraction(variance))
                first_term = left[:, 0].mean() * model.right[:, 0].mean()
                left[:, 0] *= max(1 - noise_variance / first_term, 0)
                std_ratio = 1.0
            model = model._replace(left=left).add_term(self._dependence_variances)
            return model.add_term(self._estimate_ambiguity()), std_ratio

    @property
    def _unknown_counts(self) -> IndexArray:
        """The missing entries of each column, or all entries if there are none."""
        entries = self.observed.entries
        counts = len(entries.rows) - entries.cols.entry_counts
        return counts if counts.any() else entries.cols.entry_counts

    @functools.cached_property
    def _column_errors(self) -> FloatArray:
        entries = self.observed.entries
        sums = self._variances[0].sum_columns(
            entries if len(entries) < math.prod(entries.shape) else None
        )
        return np.asarray(np.sqrt(sums / self._unknown_counts.clip(1)) * self._scaling.scales)

    def estimate_noise_error(self, selected: BoolArray) -> FloatArray:
        return _pool_columns(self._column_errors, self._unknown_counts)

    @functools.cached_property
    def _column_stds(self) -> FloatArray:
        return compute_column_stds(self.observed.entries)

    def compute_signal_scale(self) -> FloatArray:
        return _pool_columns(self._column_stds, self._unknown_counts)

    @functools.cached_property
    def noise_std(self) -> FloatArray:
        if not len(self.observed.values):
            return np.array([np.nan])
        entries, fit = self._scaling.scale_entries(), self._centered_fit
        # A given `noise` bounds the solver's variance from below, even if it is too high.
        std = math.sqrt(min(fit.estimate_noise_variance(entries), fit.compute_holdout_mse()))
        return _pool_columns(std * self._scaling.scales, entries.cols.entry_counts)

    @property
    def column_errors(self) -> FloatArray:
        entries, errors = self.observed.entries, np.full(self.observed.shape[1], np.nan)
        is_imputed = entries.cols.entry_counts < len(entries.rows)
        errors[self.observed.used_columns[is_imputed]] = self._column_errors[is_imputed]
        return errors

    @property
    def column_reliable(self) -> BoolArray:
        entries, is_reliable = self.observed.entries, np.zeros(self.observed.shape[1], bool)
        is_accurate = (
            self._column_errors < DIAGNOSTICS_CONFIG.max_error_fraction * self._column_stds
        )
        is_accurate &= entries.cols.entry_counts >= count_required_entries(len(entries.rows))
        is_accurate |= self.fit.is_exact
        is_reliable[self.observed.used_columns] = is_accurate & self.is_validated
        return is_reliable

    @property
    def entry_errors(self) -> FloatArray:
        """The `std` of the nonempty rows and columns."""
        (left, right), ratio = self._variances
        with serial_blas:
            std: FloatArray = left @ right.T
        np.sqrt(std.clip(0, out=std), out=std)
        std *= ratio * self._scaling.scales
        return std
