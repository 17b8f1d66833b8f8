"""Every use of PyTorch's private interfaces, so that a new release of it breaks one file at most."""
