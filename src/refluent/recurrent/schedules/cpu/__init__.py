"""The `cpu` schedule: one compiled loop over packed weights, on PyTorch's threads."""

from refluent.recurrent.schedules.cpu.schedule import CPU

__all__ = ["CPU"]
