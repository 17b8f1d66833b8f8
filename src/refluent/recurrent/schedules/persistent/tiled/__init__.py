"""The layouts of the `tiled` schedule, for large layers."""
