"""The error and the reliability of each column of one completed matrix, for any solver."""

from typing import NamedTuple, Self

import numpy as np

from thinrank.core.arrays import BoolArray, FloatArray
from thinrank.core.errors import format_list
from thinrank.diagnostics.procedure import Diagnostics

_MAX_LISTED_ERRORS = 6


class ColumnDiagnostics(NamedTuple):
    """The rule of `Result.reliable`, applied to each column."""

    errors: FloatArray
    """NaN where no entry is imputed."""
    is_reliable: BoolArray

    @classmethod
    def from_diagnostics(
        cls, diagnostics: Diagnostics, filled: FloatArray, missing_mask: BoolArray
    ) -> Self:
        """Judge the columns of `filled`, which has NaN where an entry is undetermined."""
        missing_counts, is_undetermined = missing_mask.sum(axis=0), np.isnan(filled)
        is_imputed = missing_counts > is_undetermined.sum(axis=0)
        # A row that stays empty says nothing about any one column.
        is_complete = ~is_undetermined[~is_undetermined.all(axis=1)].any(axis=0)
        is_complete &= ~is_undetermined.all(axis=0)
        if not is_imputed.any():
            return cls(np.full(len(is_imputed), np.nan), is_complete)
        errors = np.where(is_imputed, diagnostics.column_errors, np.nan)
        return cls(errors, is_complete & (diagnostics.column_reliable | ~is_imputed))

    def format_sentences(self, names: list[str] | None) -> list[str]:
        """Return the summary's sentences, whose length does not grow with the column count."""
        indices, sentences = np.flatnonzero(~np.isnan(self.errors)), []
        if len(self.errors) < 2 or not len(indices):
            return []
        if len(indices) > _MAX_LISTED_ERRORS:
            errors = self.errors[indices]
            sentences.append(f"By column, the error is {errors.min():.3g} to {errors.max():.3g}.")
        else:
            labels = (repr(names[j]) if names else f"column {j}" for j in indices)
            pairs = zip(self.errors[indices], labels, strict=True)
            listing = ", ".join(f"{error:.3g} in {label}" for error, label in pairs)
            sentences.append(f"The error is {listing}.")
        unreliable = np.flatnonzero(~self.is_reliable)
        if len(unreliable) == len(self.errors):
            sentences.append("No column is reliable.")
        elif count := len(unreliable):
            subject = "1 column is" if count == 1 else f"{count:,} columns are"
            listing = format_list([names[j] if names else int(j) for j in unreliable])
            sentences.append(f"{subject} not reliable: {listing}.")
        return sentences
