"""Errors, checks and threads."""
