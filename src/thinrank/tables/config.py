"""The tuning numbers of the table model."""

import dataclasses
import math


@dataclasses.dataclass(frozen=True)
class TableConfig:
    """The hyperparameters and work limits of the table model, by pipeline stage.

    The statistical values are heuristic. They were tuned together on AQI-36 outside its test
    months, and on the tables of benchmarks/table_accuracy.py under other masks; no value has a
    derivation of its own. Sizes and work limits are heuristic bounds on time and memory. Scores and
    errors are in column standard deviations, and a `_range` is (minimum, maximum).
    """

    # Applicability
    min_observed_fraction: float = 0.15
    """Below this, an unordered row determines only its low-rank factor."""
    min_sample_rows: int = 300
    sample_rows_per_column: int = 8
    """The rows to which a low rank is fitted first."""
    max_cheap_columns: int = 64
    """With more columns, the model runs only if a low-rank fit leaves a non-Gaussian residual."""
    min_full_rank_ratio: float = 1e-3
    """The smallest over the largest singular value of complete rows that cannot be of low rank."""
    comparison_sweeps: int = 30
    winning_score: float = 0.5
    decisive_score: float = 2.5
    """A low-rank fit's budget, the z-score from which it wins, and the one that ends the test."""
    max_disagreement: float = 0.75
    """Of the two fits, over the low-rank fit's error. Equally good ones differ by about 0.4."""
    band_penalty: float = 1.25
    """The factor on the model's held-out MSE in that comparison, under a poorly connected mask."""

    # Partitioning
    max_mixture_columns: int = 600
    """Columns in one model of independent rows."""
    max_series_columns: int = 128
    """Columns in one model of a time series."""
    many_series_columns: tuple[int, int] = (512, 100)
    """With more series than the first, the second replaces that limit. The cost of a series grows
    with the size of its group, and its error is within 1% at 100 and at 125."""
    clustering_row_count: int = 2000
    """Rows from which the columns are sorted and clustered."""
    training_entry_range: tuple[int, int] = (2**19, 2**22)
    """Entries in the training sample. It exceeds the minimum only for long periods or rows."""
    training_cycle_count: int = 8
    training_block_count: int = 4
    """The periods that the training sample should span, and its contiguous blocks."""
    window_entry_count: int = 2**19
    window_overlap: int = 400
    """The entries in a prediction window, and the rows of context on each side of it."""

    # Time grid and seasonality
    max_duplicate_time_fraction: float = 0.1
    """With more duplicate timestamps, the rows have no time grid."""
    max_grid_growth: int = 4
    """Grid steps for each row, above which long intervals without rows are shortened."""
    min_autocorrelation: float = 0.15
    """The mean lag-1 autocorrelation above which rows count as ordered; twice it for one column."""
    period_search_shape: tuple[int, int] = (2**16, 64)
    """The rows and columns that are searched for order and periods."""
    min_cycle_count: int = 3
    min_seasonal_gain: float = 0.02
    """The cycles that a period needs, and the variance fraction that it must explain in them."""

    # Outliers
    outlier_tail_fraction: float = 0.1
    outlier_range_ratio: float = 6
    """A value in this tail is extreme if it multiplies the column's range by this ratio."""
    max_outlier_fraction: float = 0.03
    max_corroborated_fraction: float = 0.3
    """Extreme values are kept if this fraction of the column is extreme, or of them coincide."""
    shrinkage_threshold: float = 3.0
    shrinkage_damping: float = 0.7
    """The standardized residual above which an entry is shrunk, and the step size of that."""

    # Transform and bounds
    power_exponent: float = 0.4
    power_offset: float = 0.02
    """Of the power transform. The offset, a fraction of the mean, keeps its slope finite at 0."""
    skewness_thresholds: tuple[float, float] = (0.5, -0.3)
    """If one nonnegative column exceeds the first, all that exceed the second are transformed."""
    winsorizing_limit: tuple[float, float] = (0.02, 3)
    """(q, k): transformed columns are capped k interquantile ranges above quantile 1 - q."""
    extrapolation_range: tuple[float, float] = (0.25, 50)
    """The margin of the narrow and of the wide bounds, in multiples of the observed range."""
    min_point_mass: float = 0.03
    """A column's minimum or maximum is a bound if it holds this fraction of the values."""
    extrapolation_error: float = 0.3
    extrapolation_observed_fraction: float = 0.25
    """A column gets the wide bounds if its held-out error or observed fraction is below these."""

    # EM
    iteration_entry_range: tuple[int, int] = (2**9, 2**15)
    """The table sizes with the fewest and the most iterations. Up to 4,000 entries, the fewest were
    as accurate on synthetic tables, since sampling error exceeds that of stopping early."""
    max_iterations: int = 30

    # Student-t mixture
    component_counts: tuple[int, ...] = (3, 9, 27)
    min_component_rows: int = 15
    """The mixture sizes that are tried, and a component's minimum rows and prior weight."""
    mixture_dof: float = 6
    """The degrees of freedom of each component."""
    mixture_prior_rows: float = 2
    """The weight of the factor model in the pooled covariance, in rows for each column."""
    between_component_fraction: float = 0.03
    """The fraction of the covariance of the component means that is added to the pooled one."""
    min_responsibility: float = 0.01
    """Responsibilities below this fraction of a row's largest are set to zero."""
    ridge_missing_fraction: float = 0.75
    """Columns with this fraction missing are fitted by ridge regression."""
    mixture_iteration_range: tuple[int, int] = (4, 8)
    """EM iterations at the sizes in `iteration_entry_range`. Missing entries increase them."""
    component_iterations: int = 8
    """Those of a model with several components, which starts from the one with a single one."""
    mixture_tolerance: float = 0.03
    """EM stops when the squared error of the covariance is this fraction of its sampling variance.

    At 0.01 the RMSE on synthetic tables of 61 to 600 rows is the same, and at 0.4 up to 3% higher.
    """
    screening_iterations: int = 2
    min_screening_gain: float = 0.002
    min_screening_count: int = 400
    """With this many held-out entries, a model is dropped if after those iterations it reduces the
    loss by less than that fraction, or not significantly."""
    max_dense_scatter_entries: int = 2**16
    """Components × entries, above which the M-step loops over the components to skip zeros."""
    max_mixture_rows: int = 6000
    max_mixture_work: float = 3e8
    max_conditioning_work: float = 1e10
    """Limits on the training rows, components × rows × columns², and iterations × Σ block size³."""

    # Vector autoregression
    decay_rates: tuple[float, ...] = (0.0, 0.45, 0.85, 0.98)
    """Of the exponential moving averages. The first is the previous row itself."""
    ridge_penalty: float = 80
    """On the coefficients, times the column count and the mean innovation variance."""
    ridge_weights: tuple[float, float, float] = (0.3, 0.2, 0.05)
    """Its terms: partial sums over decay rates, single coefficients, and time constants."""
    own_lag_penalty_fraction: float = 0.005
    """The fraction of that penalty that applies to a column's own moving averages."""
    innovation_prior_rows: float = 6
    """The weight of the factor model in the innovation covariance, in rows for each column."""
    innovation_dof: float = 100
    volatility_bandwidth: float = 3
    """The Student-t degrees of freedom of the row weights, and their smoothing in rows."""
    autoregression_iteration_range: tuple[int, int] = (4, 10)
    long_run_iterations: int = 50
    """EM iterations at the sizes in `iteration_entry_range`, which increase by this many times the
    fraction of entries in long runs."""
    max_batched_entries: int = 2**12
    """The size up to which a table's autoregressions are one stack instead of parallel jobs."""
    long_run_distance: int = 3
    """An entry is in a long run if it is further than this from an observed one, in rows."""
    cg_tolerance: float = 0.02
    cg_final_tolerance: float = 0.001
    cg_max_iterations: int = 150
    """Of conjugate gradients. Each solve starts from the previous solution."""

    # Holdout
    holdout_fraction: float = 0.1
    max_column_holdout_fraction: float = 0.4
    edge_holdout_fraction: float = 0.04
    """Of the observed entries: overall, at most in one column, and at most at each of its ends."""
    simulated_missing_fraction: float = 0.1
    """The missing fraction that `Imputer` assumes for a column that has fewer in training."""
    min_nested_fraction: float = 0.9
    """A row takes another's whole mask if it keeps this fraction of that row's observed count."""
    holdout_counts: tuple[int, int] = (2500, 450)
    max_narrow_columns: int = 64
    max_fold_count: int = 4
    """The holdout is repeated until it has the first count of entries, or this many folds.

    The second count is for independent rows of more columns, where a fold is expensive. It gives
    the coverage of the intervals a standard error of 1.4%.
    """

    # Validation
    min_entries: int = 50
    min_scale_entries: int = 5
    """The observed entries that a reliable result needs: in all, and in each column."""
    min_column_entries: int = 15
    sparse_column_bound: float = 3
    """A column with fewer entries is not validated. The bound on its error rises linearly, to this
    multiple of the estimate at `min_scale_entries`."""
    max_bound_ratio: float = 2
    """An error estimate is validated if its pessimistic bound is at most this multiple of it."""

    # Stacking
    distance_knots: tuple[int, ...] = (1, 5, 25)
    """The distances to an observed entry, in rows, that have their own weights."""
    moment_prior_count: float = 300
    scale_prior_count: float = 10
    """The weight in entries of the pooled error moments, and of the pooled error scales."""
    log_error_threshold: float = 0.5
    """The soft threshold on the log ratio of a learner's error to the median learner's."""
    stacking_ridge: float = 3
    """Divided by the entry count, the ridge penalty on the weights."""
    huber_quantile: float = 0.7
    """The quantile of the absolute errors at which the loss becomes linear."""
    min_learner_weights: tuple[float, float] = (0.06, 0.3)
    """A learner is kept with the first mean weight overall, or the second in one column."""
    min_temporal_weight: float = 0.4
    tilt_exponent: float = 3
    max_log_tilt: float = 0.7
    """If temporal learners have this weight, each is scaled by (its relative std)^-exponent."""

    # Calibration
    calibration_prior_counts: tuple[float, float, float] = (20, 15, 50)
    """The weight in entries of the priors on the slopes, the intercepts and the RMSE ratios."""
    max_std_factor: float = 1.25
    """The most by which a learner's std is increased, to undo its decrease in the final fit."""
    max_std: float = 3
    """The largest standard deviation that is reported."""

    # Extrapolation beyond the holdout
    rare_pair_count: float = 3
    """The rows in which a pair of columns is observed, at which it counts as half rare."""
    overlap_exponents: tuple[float, float] = (0.55, 1.8)
    """For the std and its bound. The first fits band masks that observe 15% to 45% of a matrix."""
    min_distance_count: int = 6
    min_validated_distance: int = 4
    """A distance is validated if this many held-out entries have it, or if it is this short."""
    run_growth_factors: tuple[float, float, float] = (1.5, 1, 14)
    """On the growth of the variance, for the std, the RMSE and its bound. The first gives random
    walks of 400 rows a coverage of 90%. The last allows for a path whose mean square is 4 times
    its expectation, and for the sampling error of the semivariogram."""

    def interpolate_iterations(self, iteration_range: tuple[int, int], entry_count: int) -> float:
        """Return the EM iterations in `iteration_range` for a table of `entry_count` entries."""
        smallest, largest = self.iteration_entry_range
        position = math.log(max(entry_count / smallest, 1)) / math.log(largest / smallest)
        return iteration_range[0] + min(position, 1) * (iteration_range[1] - iteration_range[0])


CONFIG = TableConfig()
