"""Quantum states from Pauli measurements."""

from thinrank.tomography.estimators import estimate_fidelity, estimate_purity
from thinrank.tomography.metrics import fidelity, purity
from thinrank.tomography.reconstruction import reconstruct

__all__ = ["estimate_fidelity", "estimate_purity", "fidelity", "purity", "reconstruct"]
