"""The `stepwise` schedule: a library matrix product and one generated kernel for each stage.

It asks nothing of a GPU but the kernel IR and PyTorch's own products, so it takes every step
program on every vendor's.
"""

from refluent.recurrent.schedules.stepwise.schedule import STEPWISE

__all__ = ["STEPWISE"]
