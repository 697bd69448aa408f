from gpu.conftest import children, target  # noqa: F401
