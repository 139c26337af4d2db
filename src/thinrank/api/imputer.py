"""`Imputer`: the table pipeline for independent rows, as a scikit-learn transformer."""

import pickle
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from thinrank.core.arrays import FloatArray, replace_nan_with_zero, to_numpy
from thinrank.core.checks import check_finite
from thinrank.core.errors import InputError, format_list
from thinrank.core.progress import ProgressCallback, use_progress
from thinrank.core.threads import serial_blas
from thinrank.solvers.table.auto import find_exact_subspace
from thinrank.tables.pipeline import fit_column_groups


def _is_numeric_column(column: Any) -> bool:
    try:
        return column.dtype.kind in "biufc" or column.dropna().astype(float) is not None
    except (TypeError, ValueError):
        return False


def _check_numeric_columns(frame: Any) -> None:
    if names := [name for name, column in frame.items() if not _is_numeric_column(column)]:
        raise InputError(
            f"Imputer needs numbers, but there is text or dates in {format_list(names)}; drop or "
            "encode those columns, as with a ColumnTransformer."
        )


class Imputer(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Impute NaN in each row from that row's other entries, as a scikit-learn transformer.

    It needs no tuning or scaling. Every missing value is imputed, and every column is kept: one
    that was empty in `fit` gets zeros. Rows are treated as independent; for a time series, call
    `complete`.

    Parameters
    ----------
    seed : int
        The random seed. The fitted model is deterministic given the data and `seed`.
    progress : callable, optional
        Called with a `SolverProgress` during `fit` and `transform`. One that cannot be pickled,
        such as a lambda, is None in a pickled copy.

    Attributes
    ----------
    n_features_in_ : int
        The number of columns in `fit`.
    feature_names_in_ : array of str
        Only if `fit` was given named columns.
    """

    def __init__(self, seed: int = 0, *, progress: ProgressCallback | None = None) -> None:
        self.seed = seed
        self.progress = progress

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        try:
            pickle.dumps(self.progress)
        except (AttributeError, TypeError, pickle.PicklingError):
            state["progress"] = None
        return state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _validate_table(self, table: Any, *, reset: bool) -> FloatArray:
        if isinstance(table, np.ma.MaskedArray):  # scikit-learn would drop the mask.
            table = to_numpy(table, "entries")
        if hasattr(table, "iloc") and table.ndim == 2:
            _check_numeric_columns(table)
        values = validate_data(
            self,
            table,
            reset=reset,
            ensure_min_samples=int(reset),
            dtype=(np.float64, np.float32),
            ensure_all_finite=False,
        )
        if np.isinf(values).any():
            check_finite(replace_nan_with_zero(values), "entries")
        return np.asarray(values)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the joint distribution of the columns.

        Parameters
        ----------
        X : array-like of shape (row_count, column_count)
            The training rows, with NaN for missing values.
        y : None
            Ignored.

        Returns
        -------
        Imputer
            This estimator.
        """
        table = self._validate_table(X, reset=True)
        times = np.zeros(len(table))
        self._groups = []
        with use_progress(self.progress), serial_blas, np.errstate(all="ignore"):
            for group, _, holdout, model in fit_column_groups(table, None, None, times, self.seed):
                self._groups.append((group, model, find_exact_subspace(holdout.table, self.seed)))
        return self

    def transform(self, X: Any) -> FloatArray:
        """Impute the missing values of each row, independently of the other rows.

        Parameters
        ----------
        X : array-like of shape (row_count, column_count)
            Rows with the columns that `fit` was given, and NaN for missing values.

        Returns
        -------
        ndarray of shape (row_count, column_count)
            A copy of `X` without NaN.
        """
        check_is_fitted(self)
        completed = self._validate_table(X, reset=False).copy()
        with use_progress(self.progress), serial_blas, np.errstate(all="ignore"):
            for group, model, subspace in self._groups:
                values = (
                    subspace.fill_determined_entries(completed[:, group])
                    if subspace
                    else completed[:, group]
                )
                indices = np.flatnonzero(np.isnan(values).any(axis=1))
                incomplete = values[indices]
                chunks = model.impute_entries(incomplete, np.isnan(incomplete), indices)
                for rows, columns, means, *_ in chunks:
                    values[indices[rows], columns] = means
                completed[:, group] = values
        completed[np.isnan(completed)] = 0
        return completed
