"""From a trace to step programs, and the PyTorch work before and after them."""
