"""Holdout masks that imitate the pattern of the missing entries.

Entries held out uniformly at random would have observed neighbors, and so would underestimate the
error in long runs of missing values.
"""

import numpy as np

from thinrank.core.arrays import BoolArray, IndexArray
from thinrank.tables.config import CONFIG


def _subsample_runs(mask: BoolArray, fraction: float, rng: np.random.Generator) -> BoolArray:
    """Keep each run in `mask` with probability `fraction`, and simultaneous runs jointly."""
    is_start = mask.copy()
    is_start[1:] &= ~mask[:-1]
    counts = is_start.sum(axis=1)
    # Four standard deviations above the Poisson mean, or all columns.
    is_joint = counts > min(counts.mean() + 4 * np.sqrt(counts.mean()), mask.shape[1] - 1)
    is_kept = rng.random(mask.shape, np.float32) < fraction
    is_kept[is_joint] = rng.random((np.count_nonzero(is_joint), 1)) < fraction
    start_rows = np.maximum.accumulate(is_start * np.arange(len(mask), dtype=np.int32)[:, None])
    return np.asarray(mask & np.take_along_axis(is_kept, start_rows, axis=0))


def _subsample_rows(
    lent_mask: BoolArray,
    kept_mask: BoolArray,
    donor_counts: IndexArray,
    fraction: float,
    rng: np.random.Generator,
) -> BoolArray:
    """Keep each entry of `lent_mask` with probability `fraction`, or each row of it jointly.

    A row is joint if its entries in `kept_mask`, less the lent ones, are about as many as its
    donor's `donor_counts`. It then resembles the donor, as a long record does when truncated.
    """
    is_joint = (kept_mask & ~lent_mask).sum(axis=1) >= CONFIG.min_nested_fraction * donor_counts
    samples = rng.random(lent_mask.shape, np.float32)
    return np.asarray(lent_mask & (np.where(is_joint[:, None], samples[:, :1], samples) < fraction))


def sample_holdout_mask(
    missing_mask: BoolArray, observed_mask: BoolArray, period: int, rng: np.random.Generator
) -> BoolArray:
    """Return observed entries under copies of `missing_mask` shifted by multiples of `period`.

    If `period` is zero the rows are independent, and the copies have their rows permuted.
    """
    holdout_mask, counts = np.zeros_like(observed_mask), observed_mask.sum(axis=0)
    fraction, max_fraction = CONFIG.holdout_fraction, CONFIG.max_column_holdout_fraction
    is_eligible, row_count = missing_mask.any(axis=0) & (counts > 1), len(missing_mask)
    target_count, cycle_count = fraction * counts[is_eligible].sum(), row_count // max(period, 1)
    for _ in range(40 if cycle_count > 1 else 0):
        if (deficit := target_count - np.count_nonzero(holdout_mask)) <= 0.2 * target_count:
            break
        if period:
            donors = np.arange(row_count) - period * rng.integers(1, cycle_count)
        else:
            donors = rng.permutation(row_count)
        lent_mask, kept_mask = missing_mask[donors], observed_mask & ~holdout_mask
        available = kept_mask & is_eligible
        probability = deficit / max(int(np.count_nonzero(lent_mask & available)), 1)
        if period:
            added = _subsample_runs(lent_mask, probability, rng) & available
        else:
            donor_counts = (observed_mask[donors] & ~lent_mask).sum(axis=1)
            added = (
                _subsample_rows(lent_mask, kept_mask, donor_counts, probability, rng) & available
            )
        holdout_mask |= added & ((holdout_mask | added).sum(axis=0) <= max_fraction * counts)
    # Shorter blocks replace runs that are too long to copy, such as half of a column.
    has_long_runs = is_eligible & (missing_mask.mean(axis=0) > max_fraction / 2)
    if (is_uncovered := has_long_runs & ~holdout_mask.any(axis=0)).any():
        length = max(int(counts[is_uncovered].min() * fraction / 2), 1)
        blocks = rng.random((len(missing_mask) // length + 1, len(counts))) < fraction
        added = blocks.repeat(length, axis=0)[: len(missing_mask)] & observed_mask & is_uncovered
        holdout_mask |= added & (added.sum(axis=0) < counts)
    return holdout_mask


def sample_folds(
    target_mask: BoolArray,
    observed_mask: BoolArray,
    periods: tuple[int, ...] | None,
    rng: np.random.Generator,
) -> BoolArray:
    """Return one holdout mask, or several independent ones for a small table.

    For a time series, the first also tests extrapolation: where a column of `target_mask` starts or
    ends with a run, the observed entries next to that run are held out.
    """
    period = 0 if periods is None else periods[0] if periods else 1
    first_mask = sample_holdout_mask(target_mask, observed_mask, period, rng)
    if periods is not None:
        available = observed_mask & ~first_mask
        max_lengths = CONFIG.edge_holdout_fraction * available.sum(axis=0)
        for order in np.s_[::1], np.s_[::-1]:
            lengths = np.minimum(target_mask[order].argmin(axis=0), max_lengths)
            is_near_edge = available[order].cumsum(axis=0, dtype=np.int32) <= lengths
            first_mask[order] |= available[order] & is_near_edge
    masks, entry_count = [first_mask], max(int(first_mask.sum()), 1)
    is_wide = periods is None and target_mask.shape[1] > CONFIG.max_narrow_columns
    while len(masks) < min(CONFIG.holdout_counts[is_wide] / entry_count, CONFIG.max_fold_count):
        masks.append(sample_holdout_mask(target_mask, observed_mask, period, rng))
    return np.array(masks)
