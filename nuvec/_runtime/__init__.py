"""Evaluates graphs that nobody compiled, and keeps the programs that it makes."""
