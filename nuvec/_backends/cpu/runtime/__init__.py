"""Runs kernels: the table and its native driver, the threads, and the pool of memory."""
