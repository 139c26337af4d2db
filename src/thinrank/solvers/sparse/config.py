"""The tuning numbers of the sparse solvers.

They are heuristic unless a derivation is given; benchmarks/completion_limits.py,
completion_speed.py and local_minima.py measure their effect. An MSE is relative to the mean square
of the data, oversampling is entries per degree of freedom, and a `_range` is (minimum, maximum).
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class ALSConfig:
    """When the ALS fast path applies, and when it is abandoned. All values are heuristic."""

    block_size: int = 16
    min_power_iterations: int = 3
    """For the subspace iteration that initializes new components."""
    min_spectral_gap: float = 1.3
    """The ratio of consecutive singular values that indicates a rank."""
    min_oversampling: float = 2.5
    """Divided by the actual oversampling, it also estimates a plain sweep's convergence rate."""
    max_mse_ratio: float = 0.6
    """A sweep that leaves more of the MSE ends the iteration."""
    max_pivot_ratio: float = 1e4
    """Expected over actual pivot, above which a row's normal equations are ill-conditioned."""
    min_component_ratio: float = 1e3
    """A component's mean square over the MSE tolerance, below which it may be spurious."""


@dataclasses.dataclass(frozen=True)
class BeliefPropagationConfig:
    """The noise schedule, rank growth and stopping rule. All values are heuristic."""

    initial_std: float = 0.3
    """Of a new component's random entries, relative to their prior."""
    noise_change_range: tuple[float, float] = (0.05, 5)
    """The factor by which one sweep may change the noise variance."""
    min_noise_fractions: tuple[float, float] = (1e-2, 1e-4)
    """Of the typical holdout MSE and of the training MSE. The second lets slow rows converge."""
    damping: float = 1e-7
    """Bounds the condition number of a row that has fewer entries than components."""
    initial_rank: int = 8
    max_rank: int = 128
    """Unless a rank is given."""
    max_sweeps: int = 400
    warmup_sweeps: int = 3
    """Before new components are evaluated."""
    progress_ratio: float = 0.997
    """A sweep is stalled unless it brings the holdout MSE below this fraction of its minimum."""
    max_stalled_sweeps: tuple[int, int] = (4, 12)
    low_oversampling: float = 4
    """The first limit on stalled sweeps applies from this oversampling up, the second below it."""
    min_component_ratio: float = 30
    """A component's mean square over the MSE of a nearly exact fit, below which it is spurious."""
    max_score_ratio: float = 1.1
    """The last iterate is returned unless its holdout score exceeds the best by this factor."""
    max_direct_rank: int = 16
    max_direct_work: float = 2e7
    """Above both this rank and this entry count times rank², rows are solved iteratively."""
    min_iterative_mse: float = 1e-6
    """Below this holdout MSE they are solved directly again, in double precision."""
    max_coherence: float = 4
    final_direct_sweeps: int = 4
    """If a row's leverage is this many times a Gaussian row's, direct sweeps end the iteration."""
    iterative_progress_ratio: float = 0.99
    """Iterative sweeps end when one leaves this fraction of the holdout MSE."""
    iterative_growth_snr: float = 1
    """The rank of iterative sweeps grows if three quarters of the components have this SNR."""


@dataclasses.dataclass(frozen=True)
class VariableProjectionConfig:
    """The limits of one descent, and of multistart. All values are heuristic."""

    initial_damping: float = 1e-3
    damping_range: tuple[float, float] = (1e-12, 1e4)
    """The minimum only keeps an underdetermined row unchanged. The maximum ends a descent."""
    cg_tolerance: float = 0.03
    max_step_cg_iterations: int = 200
    max_cg_iterations: int = 3000
    """For a descent or a diagnostic probe. A longer descent nearly always diverges."""
    max_steps: int = 150
    stall_tolerances: tuple[float, float] = (1e-5, 1e-9)
    """The relative change in MSE that ends a descent: during multistart, and finally."""
    multistart_cg_iterations: int = 40
    start_count_range: tuple[int, int] = (10, 30)
    """Method "gauss-newton" uses these starts if its first descent takes more CG iterations."""
    same_minimum_ratio: float = 1.001
    """Descents whose MSEs are within this ratio have reached the same local minimum."""
    work_budget: float = 1.2e9
    """The entries that CG may visit over all starts, which takes some seconds."""


@dataclasses.dataclass(frozen=True)
class SparseSVTConfig:
    """The partial SVD and early termination, all heuristic. tau and delta are as published."""

    extra_vectors: int = 6
    """The minimum number of vectors beyond those above the threshold."""
    svd_tolerance: float = 0.1
    """For the singular vectors' residual, relative to the last change in the iterate."""
    max_power_iterations: int = 100
    min_oversampling: float = 0.5
    """SVT terminates if its rank grows so high that the oversampling is lower."""
    stall_interval: int = 100
    stall_ratio: float = 0.9
    """SVT terminates if an interval of iterations leaves this fraction of the residual."""


@dataclasses.dataclass(frozen=True)
class ValidationConfig:
    """The holdout and the probes of the diagnostics. benchmarks/calibration.py measures them."""

    random_mask_margin: float = 1.2
    max_random_value: float = 0.93
    """On the edge of a random mask's spectrum: a factor, and a limit for very sparse masks."""
    small_gap_value: float = 0.6
    """The mask's second singular value, from which least squares has many local minima."""
    min_mode_support: float = 0.02
    """The fraction of the entries that a mode of the mask must involve."""
    mask_mode_count: int = 15
    mask_iteration_range: tuple[int, int] = (3, 100)
    """The block size and the iterations of subspace iteration on the mask."""
    max_variance_rank: int = 16
    max_covariance_size: int = 2**23
    """The components whose variances are modeled, and the numbers in their rows' covariances."""
    min_dependence_score: float = 3.5
    dependence_weight: float = 1.6
    """The z-score from which the values vary with the mask, and the error per unit of variance."""
    max_uniqueness_rank: int = 8
    """The components of an inexact fit that are tested for uniqueness."""
    holdout_fraction: float = 0.1
    target_holdout_count: int = 1500
    max_fold_count: int = 5
    """Each fold holds out that fraction, until all have that many entries or this many are done."""
    run_count: int = 24
    """The runs of rows that borrow their masks independently."""
    min_kept_fractions: tuple[float, float] = (0.6, 0.7)
    """A row keeps these fractions: of its entries, and of its donor's if those are fewer."""
    min_entry_count: int = 50
    """With fewer entries, the standard error of a validated RMSE exceeds a tenth."""
    min_oversampling: float = 1.5
    """Below this, the residual of a reliable fit must be Gaussian."""
    max_kurtosis: float = 3.5
    """Of a Gaussian residual. Rows with few entries add a little to 3."""
    detection_snr: float = 4
    """A last component below this explained power per degree of freedom indicates weaker ones."""
    null_space_tolerance: float = 1e-9
    probed_entry_count: int = 50_000
    max_probe_count: int = 10
    """A small exact fit needs several draws of noise."""


@dataclasses.dataclass(frozen=True)
class AutoConfig:
    """The preprocessing and the fallbacks of method "auto". All values are heuristic."""

    min_column_entries: int = 10
    """The entries needed to estimate a column's own scale and mean."""
    common_scale_ratios: tuple[float, float] = (10, 1e4)
    """The ratios of column scales from which their own scales are tried too, and tried first."""
    min_error_slope: float = 0.3
    """The slope of log holdout error on log column scale, from which own scales may fit better."""
    min_offset_stds: float = 3
    """Centering is tried if a column's mean is this many standard deviations from zero."""
    min_relative_range: float = 1e-3
    """A column's range over its magnitude, below which a stack is centered matrix by matrix."""
    constant_column_significance: float = 1e-3
    """The accepted probability that any column's entries are equal by chance."""
    max_svd_size: int = 1500
    """The shorter side of a fully observed matrix, up to which its SVD is computed."""
    max_refinement_mse: float = 0.1**2
    max_refinement_squared_error: float = 1000
    """Above this mean or sum of squared residuals, a fit is noisy rather than unconverged."""
    max_iterations_without_fallback: int = 30
    """An exact fit that took longer is compared with the fallbacks, which may find a lower rank."""
    max_continuation_mse: float = 0.9
    """A higher holdout MSE shows that there is no signal to make consistent."""
    max_band_dof_fraction: float = 0.6
    """Of the entries. From about 0.75, belief propagation overfits a band without detecting it."""
    continuation_step: float = 0.5
    continuation_start: float = 3
    """The step along a band in half widths, and the length of the first part in steps."""
    max_continuation_steps: int = 100
    continuation_sweeps: int = 6
    """The sweeps of each step."""
    max_multistart_mse: float = 0.05**2
    start_count_range: tuple[int, int] = (2, 8)
    """The multistart fallback applies below this holdout MSE, with these starts for each rank."""
    rank_penalty: float = 1.02
    fallback_penalty: float = 1.05
    """Factors on a candidate's holdout MSE: for each component, and for being a fallback's."""
    band_penalty: float = 2
    """That on the first fit under a band, where short cycles can halve a leave-one-out MSE."""


ALS_CONFIG = ALSConfig()
BELIEF_PROPAGATION_CONFIG = BeliefPropagationConfig()
VARIABLE_PROJECTION_CONFIG = VariableProjectionConfig()
SPARSE_SVT_CONFIG = SparseSVTConfig()
VALIDATION_CONFIG = ValidationConfig()
AUTO_CONFIG = AutoConfig()
