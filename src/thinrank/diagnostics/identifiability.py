"""Whether measurements determine an estimate: local uniqueness, and significance of the fit."""

from typing import Any

import numpy as np

from thinrank.core.arrays import BoolArray, FloatArray
from thinrank.core.checks import create_generator
from thinrank.diagnostics.config import DIAGNOSTICS_CONFIG
from thinrank.diagnostics.reasons import Check, Reason
from thinrank.diagnostics.tangent_space import TangentSpace


def estimate_null_space_fraction(space: TangentSpace, tolerance: float, seed: int) -> FloatArray:
    """Measure a random perturbation, recover it, and return the relative error of each part.

    The error is the perturbation's component in the null space of the Jacobian. It is zero, to
    the solver's `tolerance`, only if the estimate is locally unique.
    """
    planted = space.draw_perturbation(create_generator(seed, "planted change"))
    recovered = space.solve_least_squares(space.measure(planted), tolerance)
    reference = space.compute_squared_norms(planted).mean(axis=-1, keepdims=True)
    return np.asarray(np.sqrt(space.compute_squared_norms(recovered - planted) / reference))


def check_uniqueness(fraction: Any, rank: Any) -> Check:
    """Check the largest null space `fraction` of each problem."""
    limit = DIAGNOSTICS_CONFIG.max_null_space_fraction
    values = {"rank": rank, "fraction": fraction, "limit": limit}
    return Reason.NOT_UNIQUE, ~np.less(fraction, limit), values


def is_fit_significant(snr: FloatArray, measurement_counts: Any, model_dof: Any) -> BoolArray:
    """Test whether fits are too close to the measurements to be far from the truth.

    `snr` is a ratio of powers, with a row for each fit and a column for each noise level.

    Notes
    -----
    This is a union bound. Of the order of exp(cf) distinct matrices have f degrees of freedom. One
    at distance d from the truth fits a further measurement to within its noise εᵢ with probability
    about εᵢ/d. A fit is significant if the probability that any fits all is below exp(-5).
    """
    informative_fraction = (snr > 1).mean(axis=1)  # Measurements below their noise do not count.
    log_ratios = np.log(np.maximum(DIAGNOSTICS_CONFIG.significant_distance**2 * snr, 1))
    residual_dof = informative_fraction * measurement_counts - model_dof
    log_evidence = log_ratios.mean(axis=1) / 2 / informative_fraction * residual_dof
    return np.asarray(log_evidence > DIAGNOSTICS_CONFIG.entropy_per_dof * model_dof + 5)
