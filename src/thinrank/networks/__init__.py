"""Layers as pure functions of arrays and parameters, and the trained model that runs them."""
