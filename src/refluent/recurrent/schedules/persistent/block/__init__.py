"""The layouts of the `block` schedule, for small layers."""
