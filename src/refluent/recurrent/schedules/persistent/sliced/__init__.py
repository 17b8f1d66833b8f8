"""The layouts of `cluster` and `grid`, which differ only in how a team's blocks exchange data."""
