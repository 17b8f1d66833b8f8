"""The C helpers of generated code. A program gets only those that it uses, which keeps it short.

`types.h` always comes first. In the other headers, each paragraph defines one `rf_` name, and the
first to define a name wins. A paragraph that starts with a line such as

    // for T in f32 f64; O:S in add:+ mul:*

stands for one definition for each combination, with `$T`, `$O` and `$S` replaced.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from refluent.compiler.dtypes import BOOL, I64, DType
from refluent.compiler.primitives import FLOATS, PRIMITIVES

_FOLDER = Path(__file__).parent
_HEADERS = (
    "lanes", "arithmetic", "casts", "maths", "maths64", "libm", "memory", "fours", "atomics",
)  # fmt: skip
_TEMPLATE = "// for "
_DEFINED = re.compile(r"^(?:RF_\w+ [\w$ ]+ \*?|#define )(rf_[\w$]+)\(", re.MULTILINE)
_MENTIONED = re.compile(r"\brf_\w+")

# The primitives whose helpers are tens of instructions long.
MATHS = frozenset({
    "exp", "exp2", "expm1", "tanh", "sigmoid", "log", "log2", "log10", "log1p", "pow",
    "sin", "cos", "tan", "atan", "atan2", "hypot", "erf", "fmod", "quot", "rem",
})  # fmt: skip

Bindings = tuple[tuple[str, str], ...]


def _libm_names(arity: int) -> str:
    return " ".join(
        name
        for name, primitive in PRIMITIVES.items()
        if (primitive.arity, primitive.accepts, primitive.spelling) == (arity, FLOATS, name)
    )


# Lists that a template's first line may name. Atomics work on booleans as integers.
_GROUPS = (
    ("UNARY", _libm_names(1)),
    ("BINARY", _libm_names(2)),
    ("STORED", " ".join(repr(x) for x in DType if x is not BOOL)),
    ("ELEMENTS", " ".join(f"{x!r}:{I64 if x is BOOL else x.computed!r}" for x in DType)),
)


def link(source: str, lanes: int) -> str:
    """A whole C program: `source`, after the helpers that it needs, for vectors of `lanes`."""
    definitions = _definitions()
    needed: dict[str, str] = {}

    def include(text: str, defining: str | None = None) -> None:
        for name in dict.fromkeys(_MENTIONED.findall(text)):
            if name in definitions and name not in needed and name != defining:
                definition = _substitute(*definitions[name])
                include(definition, name)
                needed[name] = definition

    include(source)
    return "\n\n".join([f"#define RF_LANES {lanes}", read("types.h"), *needed.values(), source])


@functools.cache
def read(name: str) -> str:
    """The text of one of this folder's files."""
    return (_FOLDER / name).read_text(encoding="utf-8").strip()


@functools.cache
def _definitions() -> dict[str, tuple[str, Bindings]]:
    definitions: dict[str, tuple[str, Bindings]] = {}
    for header in _HEADERS:
        for paragraph in read(f"{header}.h").split("\n\n"):
            if name := _DEFINED.search(paragraph):
                for text, bindings in _instances(paragraph):
                    definitions.setdefault(_substitute(name[1], bindings), (text, bindings))
    return definitions


def _instances(paragraph: str) -> Iterator[tuple[str, Bindings]]:
    if not paragraph.startswith(_TEMPLATE):
        yield paragraph, ()
        return
    heading, text = paragraph.removeprefix(_TEMPLATE).split("\n", 1)
    heading = _substitute(heading, _GROUPS)
    choices = []
    for clause in heading.split(";"):
        letters, _, *options = clause.split()
        keys = [f"${letter}" for letter in letters.split(":")]
        choices.append([tuple(zip(keys, option.split(":"), strict=True)) for option in options])
    for combination in itertools.product(*choices):
        yield text, sum(combination, ())


def _substitute(text: str, bindings: Bindings) -> str:
    for key, value in bindings:
        text = text.replace(key, value)
    return text
