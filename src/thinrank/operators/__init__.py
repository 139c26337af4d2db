"""Linear maps from a matrix to its measurements."""

from thinrank.operators.adjoint_test import check_adjoint
from thinrank.operators.base import Operator
from thinrank.operators.dense import Dense
from thinrank.operators.entries import Entries
from thinrank.operators.linear import Linear
from thinrank.operators.pauli import Pauli

__all__ = ["Dense", "Entries", "Linear", "Operator", "Pauli", "check_adjoint"]
