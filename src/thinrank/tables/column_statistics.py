"""Statistics of the observed values in each column, against which its error is judged."""

import numpy as np

from thinrank.core.arrays import FloatArray
from thinrank.core.threads import serial_blas
from thinrank.tables.config import CONFIG
from thinrank.tables.mixture_selection import sample_nonempty_rows
from thinrank.tables.partitioning import group_columns
from thinrank.tables.power_transform import PowerTransform
from thinrank.tables.student_t_mixture import StudentTMixture


def count_required_entries(row_count: int) -> int:
    """Return the observed entries that a column needs for its own error to be validated."""
    return min(CONFIG.min_column_entries, (row_count + 1) // 2)


def compute_column_std(table: FloatArray) -> FloatArray:
    """Return the standard deviation of each column's observed values, without overflow."""
    if np.iscomplexobj(table):
        parts = (np.where(np.isnan(table), np.nan, part) for part in (table.real, table.imag))
        return np.asarray(np.hypot(*map(compute_column_std, parts)))
    with np.errstate(all="ignore"):
        transform = PowerTransform.from_table(table, use_power=False)
    return np.asarray(transform.std * transform.scale)


def estimate_factor_noise(table: FloatArray) -> FloatArray:
    """Return the noise standard deviation of each column under a factor model."""
    noise_std = np.zeros(table.shape[1])
    with serial_blas, np.errstate(all="ignore"):
        for columns in group_columns(table, CONFIG.max_mixture_columns):
            values = table[np.ix_(sample_nonempty_rows(table), columns)]
            linear = PowerTransform.from_table(values, use_power=False)
            model = StudentTMixture.from_precision(np.eye(len(columns)))
            model = model.run_em(linear.compute_scores(values), CONFIG.max_iterations)
            noise_std[columns] = np.sqrt(model.noise_variances) * linear.std * linear.scale
    return noise_std
