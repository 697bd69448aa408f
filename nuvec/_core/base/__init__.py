"""Dtypes, errors, devices, layouts and the per-thread context."""
