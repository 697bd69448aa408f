"""`compile` and `compile_mut`: keys, traces, the cache, and the generated path for repeated calls."""
