"""The tuning numbers of `locate`."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class LocateConfig:
    """The thresholds and work limits of `locate`, by stage.

    Values are heuristic, unless a field says otherwise. Lengths and residuals are relative to the
    RMS measured distance. The "tolerance" is `StressProblem.compute_stress_tolerance`.
    """

    # Initialization
    landmark_count: int = 100
    extra_dimension_count: int = 3
    """The landmarks of multidimensional scaling, and the dimensions that it adds to `dim`."""
    extra_dimension_penalties: tuple[float, ...] = (0, 0.003, 0.03, 0.3)
    """The penalty per edge on those dimensions, in successive L-BFGS runs."""
    trilateration_batch_fraction: float = 0.8
    """Points are solved together if they have this fraction of the most located neighbors."""

    # Stress minimization
    max_lbfgs_iterations: int = 150
    lbfgs_tolerances: tuple[float, float] = (1e-7, 1e-5)
    """The absolute and the relative decrease in one iteration below which L-BFGS stops."""
    max_gauss_newton_iterations: int = 40
    min_stress_decrease: float = 1e-4
    """The relative decrease in one iteration below which Gauss-Newton has stalled."""
    target_residual: float = 1e-11
    min_noise_std: float = 1e-7
    """The RMS residual at which Gauss-Newton stops, and that below which a fit is exact."""

    # Multistart
    max_starts_per_initializer: int = 5
    max_unverifiable_starts: int = 4
    """The starts in all, while the residual is too large or no distance is redundant."""
    max_refined_stress_ratio: float = 25
    max_repaired_stress_ratio: float = 4
    """A start is refined, and the second best is repaired, only within these of the best stress."""
    agreement_ratio: float = 1.002
    """Two fits agree if the ratio of their stresses is below this."""
    max_rms_to_median_ratio: float = 2.5
    """Of the absolute residuals. It is 1.5 for Gaussian noise, and higher for folds or outliers."""

    # Reflections
    max_deviance: float = 9
    """The likelihood-ratio statistic below which another fit is plausible. Whatever the geometry,
    Gaussian noise favors a wrong reflection by more with probability at most Φ(-3) = 0.13%."""
    min_test_dof: int = 3
    """With fewer residual degrees of freedom, a test would reject almost nothing."""
    margin_ratio: float = 10
    """The margin at which located neighbors determine a point, in tolerances."""
    screening_ratio: float = 100
    """The stress that a rigid reflection may add and still be refitted, in tolerances."""
    max_convexity_ratio: float = 3
    """The stress that reflecting one point adds, over that of projecting it. One basin gives 4."""
    hyperplane_iterations: int = 3
    refit_point_count: int = 100
    """The surrounding points that are refitted with the reflected ones, at least."""
    refit_precision: float = 1e-4
    min_stress_change: float = 0.01
    """The decreases in stress that end a refit and that count as a repair, in tolerances."""
    max_refit_count: int = 300
    max_reflection_rounds: int = 6
    resolution_ratio: float = 100
    """The squared shift that an exact fit does not resolve, over its largest residual."""
    max_coplanar_thickness: float = 0.01
    """The standard deviation along the last principal axis, below which a layout may bend."""

    # Error model
    noise_profiles: tuple[tuple[float, float, float], ...] = (
        (0, 0, 0.4),
        (0.01, 1, 0.3),
        (0.01, 0.25, 0.02),
        (0.01, 0.5, 0.04),
        (0.01, 0.75, 0.02),
        (0.3, 1, 0.04),
        (0.6, 1, 0.04),
        (1.2, 1, 0.02),
    )
    """The offset, exponent and prior weight of each `NoiseModel`. The priors favor additive and
    proportional noise, since the profile is extrapolated from short distances to long ones."""
    min_noise_model_dof: int = 10
    """With fewer residual degrees of freedom, the noise is taken to be additive."""
    interval_prior_dof: int = 50
    """The degrees of freedom at which the empirical and the Gaussian quantile count equally."""
    max_correlation_score: float = 3
    """The z-score above which the residuals of adjacent edges count as correlated."""
    extrapolation_ratio: float = 1.5
    """The RMS unmeasured distance, above which the residuals cannot represent its error."""
    tail_probability: float = 0.005
    """The error estimate is at least half of the error that is exceeded with this probability."""
    max_direct_size: int = 1000
    """The order of the largest matrix that is factorized in dense form."""
    probe_count_range: tuple[int, int] = (4, 64)
    direct_probe_budget: int = 400_000
    iterative_probe_budget: int = 100_000
    """The number of noise draws is a budget over the number of edges, clipped to the range."""
    probe_tolerance: float = 0.003
    max_probe_iterations: int = 1000

    # Diagnostics
    max_relative_residual: float = 0.1
    lower_dimension_ratios: tuple[float, float] = (10, 1.75)
    """`dim - 1` dimensions suffice if they multiply the noise estimate by less than these, before
    and after refinement."""
    max_clique_anchor_count: int = 100
    """The anchors that are joined pairwise into one rigid component."""
    anchor_test_level: float = 1e-3
    max_anchor_noise_ratio: float = 3
    """Distances between anchors contradict their coordinates if an F-test rejects them at that
    level, and their RMS residual is over this multiple of the noise."""
    min_anchor_residual: float = 0.01
    """The RMS residual that their own scatter cannot reject, since rounding leaves many exact."""
    max_rigid_motion_ratio: float = 3
    """The RMS displacement of a point by a rigid motion about the anchors, over the noise."""


CONFIG = LocateConfig()
