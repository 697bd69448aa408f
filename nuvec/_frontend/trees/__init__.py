"""Trees: how objects come apart into a hashable structure and leaves, and how changes get back into them."""
