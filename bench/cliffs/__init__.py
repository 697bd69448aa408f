"""Hunts for cliffs: cases that cost far more than a neighbour that does the same work."""
