"""What recurrent layers raise and warn of."""

from __future__ import annotations

from refluent.compiler.errors import Position, RefluentError


class RecurrenceError(RefluentError, ValueError):
    """An argument of a recurrent layer has the wrong shape, dtype, device or value."""


class FusionError(RefluentError):
    """A cell cannot be fused, and `strict=True` or `schedule=` rules out running it as the loop."""


class FusionWarning(UserWarning):
    """A cell cannot be fused, and runs as the Python loop."""


class Unfusable(BaseException):
    """Stops tracing or planning. It is no `Exception`, so that no cell can catch it by accident.

    `reason` completes the sentence "The cell cannot be fused: ...".
    """

    def __init__(self, reason: str, position: Position | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.position = position
