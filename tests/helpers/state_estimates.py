"""Repeated simulated tomography, for the bias and the coverage of its estimates."""

from typing import NamedTuple

import numpy as np

from tests.helpers.states import (
    compute_probabilities,
    create_ghz_state,
    draw_counts,
    measure_expectations,
    sample_labels,
    sample_state,
)
from thinrank.tomography import estimate_fidelity, estimate_purity, fidelity, purity, reconstruct

RUNS_PER_STATE = 25


class Experiment(NamedTuple):
    """`data` is "counts", or expectations with "1/√shots", "binomial errors" or "no errors"."""

    qubit_count: int
    data: str
    fraction: float
    shots: int
    target: str
    """"GHZ" or "random"."""
    channel: str
    """"depolarised", "dephased" or "random mixture": the state that is mixed into the target."""
    strength: float
    target_depolarization: float = 0.0


def sample_truth_and_target(rng, experiment):
    count, strength = experiment.qubit_count, experiment.strength
    pure = create_ghz_state(count) if experiment.target == "GHZ" else sample_state(rng, count)
    mixed = np.eye(len(pure)) / len(pure)
    admixture = {
        "depolarised": mixed,
        "dephased": np.diag(pure.diagonal()),
        "random mixture": sample_state(rng, count, len(pure)),
    }[experiment.channel]
    target = pure + experiment.target_depolarization * (mixed - pure)
    return pure + strength * (admixture - pure), target


def simulate_reconstruction(rng, experiment, truth, probabilities):
    count, data, fraction, shots, *_ = experiment
    if data == "counts":
        bases = rng.permutation([*probabilities])[: round(fraction * 3**count)].tolist()
        return reconstruct(
            draw_counts(rng, {basis: probabilities[basis] for basis in bases}, shots)
        )
    values = measure_expectations(rng, truth, sample_labels(rng, count, fraction), shots)
    errors = {
        "1/√shots": shots**-0.5,
        "binomial errors": {label: ((1 - y**2) / shots) ** 0.5 for label, y in values.items()},
        "no errors": None,
    }[data]
    return reconstruct(values, errors)


def score_estimates(rng, experiment, run_count):
    """Return the scores of the fidelity and of the purity, and each run's error ratio.

    A score is the bias over the mean standard error, and the coverage of the 95% intervals. An
    error ratio is `error_estimate` over the true error.
    """
    runs, ratios = [], []
    for run in range(run_count):
        if run % RUNS_PER_STATE == 0:
            truth, target = sample_truth_and_target(rng, experiment)
            probabilities = compute_probabilities(truth) if experiment.data == "counts" else None
            expected = [fidelity(truth, target), purity(truth)]
        result = simulate_reconstruction(rng, experiment, truth, probabilities)
        values, errors = np.transpose([estimate_fidelity(result, target), estimate_purity(result)])
        runs.append([values - expected, errors])
        rmse = np.sqrt(np.mean(np.abs(result.matrix - truth) ** 2))
        ratios.append(result.error_estimate / max(rmse, 1e-300))
    deviations, errors = np.transpose(runs, (1, 2, 0))
    coverages = np.mean(np.abs(deviations) <= 1.96 * errors, axis=1)
    return *zip(deviations.mean(axis=1) / errors.mean(axis=1), coverages, strict=True), np.array(
        ratios
    )
