"""Primitives that hold tapes or call out: loops, branches, checkpoints, custom rules, callbacks, user kernels."""
