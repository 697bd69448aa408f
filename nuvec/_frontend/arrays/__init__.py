"""The array handle, and the checks that turn what users pass into nodes."""
