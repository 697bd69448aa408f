"""The CPU back end: `@njit` kernels with explicit vectors, run by a native driver on our own threads.

`program` turns a plan into calls of `kernels`, which `runtime` runs. Both write their code with `ir`, and `loader`,
`codegen` and `njit` make machine code of it for the `target`.
"""
