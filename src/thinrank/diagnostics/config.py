"""The tuning numbers of the diagnostics."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class DiagnosticsConfig:
    """The limits behind `Result.reliable`. All are heuristic, unless a field says otherwise."""

    significant_distance: float = 0.3
    """The relative distance of the matrices that `is_fit_significant` rules out."""
    max_error_fraction: float = 0.5
    """The error of a reliable estimate over the data's standard deviation, by definition."""
    entropy_per_dof: float = 0.6
    """The c in `is_fit_significant`, calibrated on undersampled problems."""
    max_noise_ratio: float = 3
    """The residual's standard deviation over that of a known noise."""
    max_null_space_fraction: float = 1e-3
    """Of a random tangent vector, in a fit that counts as locally unique."""
    max_projection_distance: float = 0.1
    """The relative change that imposing a structure may cause."""


DIAGNOSTICS_CONFIG = DiagnosticsConfig()
