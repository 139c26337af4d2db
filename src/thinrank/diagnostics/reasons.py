"""The causes of an unreliable estimate, each with its message."""

import enum
from typing import Any


class Reason(enum.Enum):
    """A message template, whose fields are the values behind the failed check."""

    # The fit.
    NO_MEASUREMENTS = "no value is observed"
    TERMINATED = "{termination_reason}"
    NOT_CONVERGED = (
        "the relative residual is {residual:.2g} after {iterations:,} iterations "
        "(tolerance={tolerance:g})"
    )
    NO_RESIDUAL_DOF = (
        "rank {rank} has {model_dof:,} degrees of freedom, so it needs more than the {count:,} "
        "independent measurements"
    )
    NO_REDUNDANCY = (
        "the {count:,} measurements determine every entry, but none is redundant, so the noise is "
        "unknown; pass noise=0 if they are exact"
    )
    NOT_SIGNIFICANT = (
        "rank {rank} leaves a relative residual of {residual:.1%} on {count:,} measurements, so "
        "they are too few or too noisy, or the rank is not low"
    )
    UNCERTAIN_ERROR = (
        "the error estimate rests on {dof:.1f} degrees of freedom (limit {limit:g}), so the "
        "measurements are too few to validate it"
    )
    ERROR_BOUND = (
        "the relative error is about {error:.0%}, but so few measurements validate it that it "
        "could be {bound:.0%} (limit {limit:.0%})"
    )
    EXCEEDS_NOISE = "the residual is {ratio:.2g} times the given noise (noise={noise:.3g})"
    STALLED = (
        "the fit stalled with a heavy-tailed residual, on only {ratio:.2f} measurements per "
        "degree of freedom"
    )
    STRUCTURE_VIOLATED = "imposing structure={structure!r} changes the fit by {distance:.0%}"
    NOISE_NOT_ESTIMABLE = (
        "the noise cannot be estimated from {count:,} measurements at rank {rank}, or is larger "
        "than their standard errors allow"
    )

    # Identifiability.
    DISCONNECTED = "{count:,} entries have a row and a column that no path of measurements connects"
    UNDERSAMPLED = (
        "{rows:,} of the rows and {columns:,} of the columns have fewer entries than the "
        "rank, {rank}"
    )
    NOT_UNIQUE = (
        "other matrices of rank {rank} fit the measurements as well (null space fraction "
        "{fraction:.2g}, limit {limit:g})"
    )
    NOT_VALIDATED = (
        "the values vary with the pattern of the mask, so no held-out entries resemble the missing "
        "ones, and {fraction:.0%} of the estimated squared error cannot be validated"
    )

    # Accuracy.
    LARGE_ERROR = (
        "the estimated error is {error:.0%} of the data's standard deviation (limit {limit:.0%})"
    )

    # Tables.
    TOO_FEW_ENTRIES = "only {count:,} entries are observed, and held-out validation needs {limit}"
    SPARSE_COLUMNS = "{count:,} columns have fewer than {limit} observed entries"
    UNLIKE_HOLDOUT = (
        "no held-out entries resemble the missing ones, so the error could be {ratio:.1f} times "
        "its estimate (limit {limit:g})"
    )

    # Distances.
    HIGH_STRESS = (
        "the relative residual is {residual:.0%}, from noise or a need for more dimensions"
    )
    NOT_RIGID = "the distances leave {points} not uniquely determined: {names}"
    DEGENERATE_ANCHORS = (
        "the points could rotate or reflect about the anchors, which span {rank} of {dim} axes"
    )
    INCONSISTENT_ANCHORS = (
        "the measured distances contradict the anchors' coordinates (RMS difference "
        "{residual:.2g}, limit {limit:.2g}): {names} are {implied:.6g} apart but measured as "
        "{measured:.6g}, so check the units and the coordinates"
    )
    UNCERTAIN_ORIENTATION = (
        "the rotation about the anchors is uncertain and moves a point by about {error:.2g}, over "
        "{limit:g} times the noise of {noise:.2g}, so the anchors must be farther apart"
    )
    EXCESS_DIMENSION = "noise determines the last axis, since dim={dim} fits about as well"
    FLIP_AMBIGUITY = "a mirror image or another position of {points} fits within the noise: {names}"
    LOCAL_MINIMUM = (
        "no two starts agree on a fit with uniform residuals (relative residual {residual:.2g}), "
        "so it may be a local minimum, or some distances are outliers"
    )
    NOT_EUCLIDEAN = (
        "correlated residuals show that the distances are not Euclidean, and the measured ones are "
        "too short to validate the others"
    )


type Check = tuple[Reason, Any, dict[str, Any]]
"""A reason, whether it applies, and its values. Each is a scalar or has one entry per problem."""
