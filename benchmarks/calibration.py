"""How well `error_estimate`, `std` and `reliable` hold, away from the planted model.

Usage: python -m benchmarks.calibration SEED [FIGURE.png]
"""

import contextlib
import itertools
import sys
from typing import NamedTuple

import numpy as np
import sklearn.datasets
from matplotlib import cbook, image
from matplotlib.figure import Figure

import thinrank as tr
from benchmarks.table_sets import load_hangzhou
from benchmarks.timing import DATA_DIRECTORY, print_row
from tests.helpers.calibration import (
    EXACT_ERROR,
    MASKS,
    NOISES,
    SPECTRA,
    compute_rms,
    sample_completion_case,
    sample_observed_mask,
    score_completion,
)
from tests.helpers.operator_calibration import OPERATORS, score_recovery_case, score_stack_case

MATRIX_SHAPES = (60, 45), (130, 90), (400, 40), (150, 300)
BATCH_SHAPES, BATCH_SIZE = ((12, 12), (24, 16), (30, 30)), 5
FIXED_RANKS = 1, 2, 3, 5, 8, 12, 20


class Case(NamedTuple):
    """The scores of one matrix, or of one batch."""

    group: str
    name: str
    scores: list


def load_real_matrices(rng):
    """Grey images at a third of their size, and standardized tables with shuffled rows."""
    images = dict(
        zip(("china", "flower"), sklearn.datasets.load_sample_images().images, strict=True)
    )
    images["portrait"] = image.imread(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    for name, pixels in images.items():
        yield "images", name, pixels.mean(axis=2)[::3, ::3]
    tables = {
        name: getattr(sklearn.datasets, f"load_{name}")().data
        for name in ("wine", "diabetes", "breast_cancer", "digits")
    }
    tables["Hangzhou"] = load_hangzhou().reshape(80, -1).T[:1080]
    tables["PlanetLab"] = np.loadtxt(DATA_DIRECTORY / "planetlab/PlanetLabData_1")[:150, :150]
    for name, table in tables.items():
        table = table[~np.isnan(table).any(axis=1)]
        table = table[:, table.std(axis=0) > 0]
        yield "tables", name, rng.permutation(table / table.std(axis=0))


def generate_cases(rng, fixed_rank_ratios):
    for shape, *kinds in itertools.product(MATRIX_SHAPES, SPECTRA, MASKS, NOISES):
        values, observed_mask = sample_completion_case(rng, shape, *kinds)
        score, result = score_completion(values, observed_mask)
        if shape == MATRIX_SHAPES[1] and score.error > EXACT_ERROR:
            fixed_rank_ratios.append(compare_with_fixed_ranks(values, observed_mask, result))
        yield Case(f"one matrix, {kinds[1]} mask", f"{shape} {kinds} {result.solver}", [score])
    for shape, *kinds in itertools.product(BATCH_SHAPES, SPECTRA, MASKS, NOISES):
        yield Case("stacks", f"{shape} {kinds}", score_stack_case(rng, shape, *kinds, BATCH_SIZE))
    for shape, *kinds in itertools.product(BATCH_SHAPES, SPECTRA, OPERATORS, NOISES):
        scores = score_recovery_case(rng, shape, *kinds, BATCH_SIZE)
        yield Case(f"`recover`, {kinds[1]}", f"{shape} {kinds}", scores)
    for (group, name, values), mask in itertools.product(load_real_matrices(rng), MASKS):
        score, result = score_completion(values, sample_observed_mask(rng, values.shape, mask))
        yield Case(f"real {group}", f"{name} {mask} {result.solver}", [score])


def compare_with_fixed_ranks(values, observed_mask, result):
    """Return the default's error over the lowest error at any of `FIXED_RANKS`."""
    data, matrices = np.where(observed_mask, values, np.nan), [result.matrix]
    for rank in FIXED_RANKS:
        with contextlib.suppress(tr.InputError):  # The rank has too many degrees of freedom.
            matrices.append(tr.complete(data, rank).matrix)
    errors = [compute_rms(np.nan_to_num(matrix - values)) for matrix in matrices]
    return errors[0] / min(errors[1:])


def compute_coverages(cases):
    """Each case's mean coverage. Exact results, whose errors are rounding, have none."""
    inexact = ([score.coverage for score in case.scores if not score.is_exact] for case in cases)
    return np.array([np.mean(coverages) for coverages in inexact if coverages])


def print_summary(name, cases):
    scores = [score for case in cases for score in case.scores]
    ratios = np.array([score.ratio for score in scores])
    is_reliable = np.array([score.is_reliable for score in scores])
    is_accurate = np.array([score.error < 1 / 3 for score in scores])
    fractions = (
        np.abs(np.log(ratios)) <= np.log(1.5),
        np.abs(compute_coverages(cases) - 0.9) <= 0.05,
        is_reliable[is_accurate],
    )
    texts = (f"{flags.mean():.1%}" if len(flags) else "" for flags in fractions)
    print_row(name, len(scores), *texts, int(np.sum(is_reliable & (ratios < 0.5))))


def draw_reliability_diagram(cases, path):
    figure = Figure((9, 3.8), layout="constrained")
    errors, intervals = figure.subplots(1, 2)
    scores = [score for case in cases for score in case.scores if not score.is_exact]
    for is_reliable, label in (False, "not reliable"), (True, "reliable"):
        points = [(s.estimate, s.error) for s in scores if s.is_reliable == is_reliable]
        color = "C0" if is_reliable else "C1"
        errors.loglog(*np.transpose(points), ".", markersize=3, color=color, label=label)
    limits = np.array([0.02, 3])
    for factor, style in (1, "k-"), (1.5, "k:"), (1 / 1.5, "k:"):
        errors.plot(limits, factor * limits, style, linewidth=0.7)
    errors.set(xlabel="error_estimate ÷ std of the data", ylabel="true error ÷ std of the data")
    errors.set(xlim=limits, ylim=limits, title="Problems, with lines at a factor of 1.5")
    errors.legend(markerscale=3)
    intervals.axvspan(0.85, 0.95, color="0.9")
    intervals.hist(compute_coverages(cases).clip(0.6), np.linspace(0.6, 1, 41))
    intervals.set(xlabel="coverage of the 90% intervals (0.6: or less)", ylabel="cases")
    figure.savefig(path, dpi=110)


def main(seed, figure_path=None):
    cases, fixed_rank_ratios = [], []
    for case in generate_cases(np.random.default_rng(int(seed)), fixed_rank_ratios):
        cases.append(case)
        print(case.name, np.median(case.scores, axis=0).round(3), file=sys.stderr)
    columns = "estimate within 1.5×", "coverage 85% to 95%", "accurate and reliable"
    print_row("cases", "problems", *columns, "reliable at twice the estimate", header=True)
    for group in dict.fromkeys(case.group for case in cases):
        print_summary(group, [case for case in cases if case.group == group])
    print_summary("all", cases)
    median, worst = np.quantile(fixed_rank_ratios, [0.5, 1])
    print(f"Default over the best fixed rank: median {median:.3f}, worst {worst:.3f}")
    if figure_path:
        draw_reliability_diagram(cases, figure_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
