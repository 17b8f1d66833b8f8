"""Places in the user's source, and the errors that quote them."""

from __future__ import annotations

import linecache
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Position:
    """A line of the user's code, with the call that reached it if it is in a device function."""

    file: str
    line: int
    function: str
    caller: Position | None = None

    def __str__(self) -> str:
        text = f'  File "{self.file}", line {self.line}, in {self.function}'
        if source := linecache.getline(self.file, self.line).strip():
            text += f"\n    {source}"
        return f"{self.caller}\n{text}" if self.caller else text


GENERATED = Position("<generated>", 0, "refluent")


def describe(reason: str, position: Position | None = None, remedy: str | None = None) -> str:
    """The shape of every message: what is wrong, where, and what to do about it."""
    where = str(position) if position and position is not GENERATED else None
    return "\n".join(part for part in (reason, where, remedy) if part)


class RefluentError(RuntimeError):
    """The base of Refluent's own errors."""

    def __init__(
        self, reason: str, position: Position | None = None, remedy: str | None = None
    ) -> None:
        super().__init__(describe(reason, position, remedy))
        self.position = position


class CompileError(RefluentError):
    """The kernel uses something outside the language, or uses it with the wrong types."""


class DerivativeError(RefluentError):
    """A derivative was needed that could not be guaranteed right."""


class LaunchError(RefluentError, ValueError):
    """The arguments or the shape of a launch are not usable."""


class ResidencyError(LaunchError):
    """Blocks that wait for each other do not all fit on the GPU at once."""


class RaceError(RefluentError):
    """A debug run saw a data race, a read of something unset or a mismatched barrier."""


class ToolchainError(RefluentError):
    """A compiler, driver or vendor library is missing or failed."""
