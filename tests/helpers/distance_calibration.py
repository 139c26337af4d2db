"""Layouts, masks and noise for `locate`, and scores of its error estimates on them."""

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import pdist, squareform

import thinrank as tr
from tests.helpers.calibration import compute_rms, score_errors

LAYOUTS = "square", "cube", "corridor", "horseshoe", "clusters", "grid"
MASKS = "random", "radius", "short radius", "nearest"
NOISES = "none", "additive", "proportional", "heavy-tailed", "unequal", "detour"


def sample_layout(rng, kind):
    """100 points. The clusters overlap, and the grid has exactly collinear points."""
    if kind == "clusters":
        centers = np.array([[0, 0], [1, 0], [0.4, 0.9], [1.4, 0.9]])
        return np.repeat(centers, 25, axis=0) + 0.3 * rng.standard_normal((100, 2))
    if kind == "horseshoe":
        angles, radii = rng.uniform(0, 4.5, 100), rng.uniform(1, 2, (100, 1))
        return radii * np.column_stack([np.cos(angles), np.sin(angles)])
    if kind == "grid":
        return np.argwhere(np.ones((10, 10))).astype(float)
    sides = {"square": [1, 1], "cube": [1, 1, 1], "corridor": [4, 1]}[kind]
    return rng.random((100, len(sides))) * sides


def sample_measured_mask(rng, points, kind):
    """Return a condensed mask, with 9 × dim neighbors a point; 6 × dim if short or nearest."""
    distances, (count, dim) = pdist(points), points.shape
    if kind == "nearest":
        ranks = squareform(distances).argsort(axis=1, kind="stable").argsort(axis=1)
        return squareform((ranks <= 5 * dim) | (5 * dim >= ranks.T), checks=False)
    fraction = (6 if kind == "short radius" else 9) * dim / count
    if kind != "random":
        return distances <= np.quantile(distances, fraction) * (1 + 1e-9)
    return rng.random(len(distances)) < fraction


def add_distance_noise(rng, distances, measured_mask, kind):
    """Add 2% of the RMS measured distance, or of each if "proportional". A detour adds 0 to 10%."""
    if kind == "detour":
        return distances * rng.uniform(1, 1.1, len(distances))
    noise = rng.standard_normal(len(distances))
    if kind == "heavy-tailed":
        noise = rng.standard_t(4, len(distances)) / np.sqrt(2)
    elif kind == "unequal":  # Each point has a lognormal standard deviation.
        variances = rng.lognormal(0, 0.5, len(squareform(distances))) ** 2
        noise *= np.sqrt(squareform(variances + variances[:, None], checks=False) / 3.3)
    lengths = {"none": 0, "proportional": distances}.get(
        kind, compute_rms(distances[measured_mask])
    )
    return np.abs(distances + 0.02 * lengths * noise)


def sample_distance_case(rng, layout, mask, noise):
    """Return the condensed distances that would be measured, a connected mask, and `dim`."""
    component_count = 0
    while component_count != 1:
        points = sample_layout(rng, layout)
        measured_mask = sample_measured_mask(rng, points, mask)
        component_count, _ = connected_components(squareform(measured_mask))
    values = add_distance_noise(rng, pdist(points), measured_mask, noise)
    return values, measured_mask, points.shape[1]


def read_planetlab(data_directory):
    """Return the condensed round-trip times, averaged over the two directions."""
    times = np.loadtxt(data_directory / "planetlab/PlanetLabData_1")
    return squareform((times + times.T) / 2, checks=False)


def score_location(values, measured_mask, dim):
    """Locate the points, and score the unmeasured distances that are not undetermined."""
    result = tr.distances.locate(squareform(np.where(measured_mask, values, np.nan)), dim)
    stds, predicted = (squareform(matrix, checks=False) for matrix in (result.std, result.matrix))
    is_scored = ~measured_mask & ~np.isnan(stds)
    errors = (predicted - values)[is_scored]
    score = score_errors(
        errors, stds[is_scored], result.error_estimate, result.reliable, values.std()
    )
    return score, result
