"""What the IR means, lowered or not. It is slow, plain, and the judge of every back end."""

from refluent.compiler.interpreter.launch import call, interpret

__all__ = ["call", "interpret"]
