"""Real jobs of local ranks. The other modules here are what the ranks run."""
