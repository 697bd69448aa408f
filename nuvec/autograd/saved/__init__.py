"""Graph files, which docs/graph-format.md describes."""
