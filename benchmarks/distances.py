"""locate's speed on proteins and on 5,000 points, and the calibration of its error estimates.

python -m benchmarks.distances [speed] [calibration] [real] [--gr120 PATH] [--seeds FIRST STOP]
"""

import argparse
import itertools
import time
from pathlib import Path

import numpy as np
from scipy.spatial.distance import squareform

import thinrank as tr
from benchmarks.timing import DATA_DIRECTORY, print_row
from tests.helpers import distance_calibration as calibration
from tests.helpers.point_clouds import (
    compute_rmsd,
    measure_pairs_within,
    measure_random_pairs,
    read_atoms,
)


def print_speed_table():
    rng = np.random.default_rng(2027)
    cloud = rng.uniform(0, 45, (5000, 3))  # As dense as a protein's atoms.
    proteins = {
        name: read_atoms(DATA_DIRECTORY / f"proteins/{code}.pdb")
        for name, code in (("ubiquitin", "1ubq"), ("crambin", "1crn"))
    }
    headers = (
        "points",
        "distances",
        "pairs",
        "RMSD",
        "estimate",
        "unpinned",
        "reliable",
        "s",
        "diagnostics, s",
    )
    print_row(*headers, header=True)
    for name, points in (proteins | {"5,000 in a cube": cloud}).items():
        fraction = 30 / len(points)
        cases = {
            f"a random {fraction:.1%}": measure_random_pairs(points, fraction, rng),
            "below 6 Å, 1% noise": measure_pairs_within(points, 6, 0.01, rng),
        }
        for kind, pairs in cases.items():
            start_time = time.perf_counter()
            result = tr.distances.locate(pairs)
            fit_end_time = time.perf_counter()
            diagnostics = (
                f"{result.error_estimate:.2g}",
                len(result.unpinned),
                "yes" if result.reliable else "no",
            )
            seconds = fit_end_time - start_time, time.perf_counter() - fit_end_time
            print_row(
                name,
                kind,
                f"{len(pairs):,}",
                f"{compute_rmsd(result.points, points):.2g}",
                *diagnostics,
                *seconds,
            )


def format_fraction(flags):
    return f"{sum(flags)}/{len(flags)}"


def print_score_header(*names):
    print_row(
        *names,
        "estimate / error, median",
        "within 1.5×",
        "coverage, median",
        "coverage 85% to 95%",
        "reliable",
        "reliable, error over 2× estimate",
        header=True,
    )


def print_scores(scores, *names):
    """Exact results have no coverage, since their errors are rounding errors."""
    ratios = [score.ratio for score in scores]
    coverages = [score.coverage for score in scores if not score.is_exact]
    print_row(
        *names,
        f"{np.median(ratios):.2f}",
        format_fraction([1 / 1.5 < ratio < 1.5 for ratio in ratios]),
        f"{np.median(coverages):.1%}" if coverages else "",
        format_fraction([0.85 <= value <= 0.95 for value in coverages]) if coverages else "",
        format_fraction([score.is_reliable for score in scores]),
        sum(score.is_reliable and score.ratio < 0.5 for score in scores),
    )


def print_calibration_table(seeds):
    """Cross every layout, mask and noise, and print the margins of each factor."""
    factors, scores = (calibration.LAYOUTS, calibration.MASKS, calibration.NOISES), []
    for index, case in enumerate(itertools.product(*factors)):
        for seed in seeds:
            rng = np.random.default_rng([seed, index])
            score, _ = calibration.score_location(*calibration.sample_distance_case(rng, *case))
            scores.append((case, score))
    print_score_header("cases")
    for name in itertools.chain(*factors):
        print_scores([score for case, score in scores if name in case], name)
    print_scores([score for _, score in scores], "all")


def read_tsplib(path):
    """Return the condensed distances of a TSPLIB file in the format LOWER_DIAG_ROW."""
    weights = path.read_text().split("EDGE_WEIGHT_SECTION")[1].split("DISPLAY_DATA")[0].split()
    count = int((2 * len(weights)) ** 0.5)
    matrix = np.zeros((count, count))
    matrix[np.tril_indices(count)] = weights
    return squareform(matrix + matrix.T)


def print_real_table(seeds, gr120_path):
    datasets = [("PlanetLab", calibration.read_planetlab(DATA_DIRECTORY), 3, (0.05, 0.3), ())]
    if gr120_path:
        datasets.append(("gr120", read_tsplib(gr120_path), 2, (0.15, 0.3, 0.6), (0.3, 0.6)))
    print_score_header("data", "measured")
    for name, values, dim, random_fractions, shortest_fractions in datasets:
        draws = [np.random.default_rng(seed).random(len(values)) for seed in seeds]
        masks = {f"a random {f:.0%}": [draw < f for draw in draws] for f in random_fractions} | {
            f"the shortest {f:.0%}": [values < np.quantile(values, f)] for f in shortest_fractions
        }
        for kind, group in masks.items():
            scores = [calibration.score_location(values, mask, dim)[0] for mask in group]
            print_scores(scores, name, kind)


parser = argparse.ArgumentParser(description=__doc__)
table_names = ["speed", "calibration", "real"]
parser.add_argument("tables", nargs="*", choices=table_names)
parser.add_argument("--gr120", type=Path, help="The path of TSPLIB's gr120.tsp.")
parser.add_argument("--seeds", type=int, nargs=2, default=(2000, 2005))
arguments = parser.parse_args()
for table in arguments.tables or table_names:
    if table == "speed":
        print_speed_table()
    elif table == "calibration":
        print_calibration_table(range(*arguments.seeds))
    else:
        print_real_table(range(*arguments.seeds), arguments.gr120)
