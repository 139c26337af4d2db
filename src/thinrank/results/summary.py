"""The text of `Result.summary`, from statistics that can be merged across chunks of a batch."""

from typing import Any, NamedTuple, Self

import numpy as np

from thinrank.core.arrays import FloatArray, Shape


class SummaryStatistics(NamedTuple):
    """All that a summary states, in a size that does not grow with the batch."""

    method: str
    solver_names: frozenset[str]
    shape: Shape
    problem_count: int
    ranges: tuple[FloatArray, ...]
    """Those of the measurement counts, ranks, iterations and errors."""
    unreliable_count: int
    unreliable_reason: str
    """For the first problem that is not reliable."""
    undetermined_count: int

    def merge_next(self, later: Self) -> Self:
        """Combine the statistics of this chunk and the next."""
        pairs = zip(self.ranges, later.ranges, strict=True)
        return self._replace(
            solver_names=self.solver_names | later.solver_names,
            problem_count=self.problem_count + later.problem_count,
            ranges=tuple(compute_range(np.concatenate(pair)) for pair in pairs),
            unreliable_count=self.unreliable_count + later.unreliable_count,
            unreliable_reason=self.unreliable_reason or later.unreliable_reason,
            undetermined_count=self.undetermined_count + later.undetermined_count,
        )

    def format_summary(self, description: str | None = None) -> str:
        """Format the paragraph. `description` replaces its sentences on what was recovered."""
        count, unreliable_count = self.problem_count, self.unreliable_count
        if not count:
            return "There were no problems to solve."
        sentences = [description or self._format_description()]
        if unreliable_count:
            verb, scope = ("are", "in the first, ") if unreliable_count > 1 else ("is", "")
            subject = "It is" if count == 1 else f"{unreliable_count:,} of them {verb}"
            sentences.append(f"{subject} not reliable: {scope}{self.unreliable_reason}.")
        else:
            sentences.append("It is reliable." if count == 1 else "All are reliable.")
        if self.undetermined_count:
            sentences.append(f"The data leaves {self.undetermined_count:,} entries undetermined.")
        return " ".join(sentences)

    def _format_description(self) -> str:
        count, size = self.problem_count, "{:,}×{:,}".format(*self.shape)
        measurement_count, rank, iterations = map(_format_range, self.ranges[:3])
        subject = f"a {size} matrix" if count == 1 else f"{count:,} matrices of {size}"
        return (
            f"Recovered {subject} from {measurement_count} measurements"
            f"{'' if count == 1 else ' each'} by method '{self.method}' (solver "
            f"'{join_solver_names(self.solver_names)}'), with rank {rank} after {iterations} "
            f"iteration{'' if iterations == '1' else 's'}. "
            f"The estimated error per entry is {_format_range(self.ranges[3], '.2g')}."
        )


def join_solver_names(names: frozenset[str]) -> str:
    """Format `Result.solver`."""
    return "+".join(sorted(names)) or "none"


def compute_range(values: Any) -> FloatArray:
    """Compute the minimum and the maximum. The result is empty if `values` is."""
    flat = np.ravel(values)
    return np.array([flat.min(), flat.max()]) if flat.size else flat


def _format_range(bounds: FloatArray, format_spec: str = ",") -> str:
    low, high = (format(bound, format_spec) for bound in bounds)
    return low if low == high else f"{low} to {high}"
