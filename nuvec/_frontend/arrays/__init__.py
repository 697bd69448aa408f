"""The array handle, and the checks that turn what users pass into nodes."""

import nuvec._frontend.arrays.array  # noqa: F401  # first, because its methods and the ops import each other
