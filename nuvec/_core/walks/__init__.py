"""Forward mode, reverse mode and batching, as walks over a tape that emit ordinary nodes."""
