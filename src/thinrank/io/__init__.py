"""Data files, and model files as arrays plus metadata."""
