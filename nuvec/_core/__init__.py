"""What every floor above speaks of: dtypes, scalar recipes, the graph, its primitives, and walks over it."""
