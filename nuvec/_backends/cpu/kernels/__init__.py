"""Chooses the kernels for each step of a plan, and prints them as IR with explicit vectors."""
