"""Follows the calls that a cell makes while traced, for what it uses beyond its fingerprint.

A fingerprint stops at the edge of the user's code. Beyond it lie the functions and methods of
libraries, which can be patched, the globals of installed packages, and the environment. The monitor
notes those that the cell uses, and a `Guard` checks them at each call of the layer. A call that no
guard could stand for, such as reading a file or the clock, is refused before it happens.
"""

from __future__ import annotations

import dataclasses
import functools
import gc
import io
import operator
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from refluent import _torch_private as private
from refluent.recurrent.errors import Unfusable
from refluent.recurrent.tracing import libraries
from refluent.recurrent.tracing.bytecode import globals_in, imports_in, names_in, nested_code
from refluent.recurrent.tracing.fingerprint import Fingerprint
from refluent.recurrent.tracing.libraries import is_own, package_of
from refluent.recurrent.tracing.recorder import TraceRecorder, refuse
from refluent.recurrent.tracing.sandbox import Sandbox

# Work that Python does once, and that no later step would repeat.
_ONE_TIME = ("importlib._bootstrap", "_frozen_importlib", "warnings", "_py_warnings")
# The ways in which PyTorch and NumPy read files and entropy. `tokenize` does so for tracebacks.
_READERS = ("open", "fromfile", "from_file", "urandom")
# Functions that give one of PyTorch's settings which a plan's key does not hold.
_SETTINGS = """are_deterministic_algorithms_enabled get_autocast_dtype get_default_device
get_float32_matmul_precision get_num_threads initial_seed is_anomaly_enabled
is_inference_mode_enabled memory_allocated get_rng_state"""
_SEEDERS = ("manual_seed", "manual_seed_all", "seed", "set_rng_state")
_LOOKUPS = ("__getitem__", "getenv", "encode", "decode")  # What reading `os.environ[name]` runs.
_CODE = (
    types.ModuleType,
    type,
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.MemberDescriptorType,
    types.GetSetDescriptorType,
)


@dataclasses.dataclass
class Guard:
    """What a trace assumes besides its fingerprint.

    Attributes:
        lookups: The `get` methods of modules' and classes' namespaces, one for each of `names`.
        values: What those gave.
        methods: The members of `Tensor`, which operators use without naming them.
        environment: The variables that were read.
        extras: Further objects that the cell uses, with the attributes that it `mentions`.
        key: The fingerprint of the cell together with its extras, or None if there are none.
    """

    lookups: list[Callable[[str], Any]]
    names: list[str]
    values: list[Any]
    methods: list[Any]
    environment: dict[str, str | None]
    extras: list[Any]
    mentions: frozenset[str]
    key: Any

    def holds(self, fingerprint: Fingerprint) -> bool:
        found = map(operator.call, self.lookups, self.names)
        return (
            all(map(operator.is_, found, self.values))
            and list(vars(Tensor).values()) == self.methods
            and all(os.environ.get(name) == value for name, value in self.environment.items())
            and (self.key is None or _key_of(fingerprint, self.extras, self.mentions) == self.key)
        )


def _key_of(fingerprint: Fingerprint, extras: list[Any], names: frozenset[str]) -> Any:
    try:
        return Fingerprint(*fingerprint.roots, *extras, names=names).key
    except Unfusable as unfusable:
        return unfusable.reason


class Monitor:
    """Gathers a `guard` over all the runs of the cell whose `fingerprint` it is given."""

    def __init__(self, fingerprint: Fingerprint) -> None:
        self._fingerprint = fingerprint
        self._bindings: dict[tuple[int, str], tuple[Any, str]] = {}
        self._variables: set[str] = set()
        self._extras: dict[int, Any] = {}
        self._names = fingerprint.names
        self._owners = [Tensor, *fingerprint.libraries]
        self._watched = {part for code in fingerprint.code for part in nested_code(code)}

    def guard(self) -> Guard:
        """For things as they are now, which is once tracing has filled the libraries' caches."""
        lookups = [table.get for table, _ in self._bindings.values()]
        names = [name for _, name in self._bindings.values()]
        extras = list(self._extras.values())
        is_wider = extras or self._names != self._fingerprint.names
        return Guard(
            lookups,
            names,
            list(map(operator.call, lookups, names)),
            list(vars(Tensor).values()),
            {name: os.environ.get(name) for name in self._variables},
            extras,
            self._names,
            _key_of(self._fingerprint, extras, self._names) if is_wider else None,
        )

    @contextmanager
    def following(self, recorder: TraceRecorder, sandbox: Sandbox) -> Iterator[None]:
        self._recorder, self._sandbox = recorder, sandbox
        self._noted: set[Any] = set()
        self._walked: set[int] = set()
        self._muted: types.FrameType | None = None
        profiler, was_collecting = sys.getprofile(), gc.isenabled()
        gc.disable()  # Or unrelated finalisers would seem to be the cell's calls.
        sys.setprofile(self._event)
        try:
            yield
            if sys.getprofile() != self._event:  # Python drops a profiler that has raised.
                raise Unfusable("it uses something that cannot be watched, within a bare `except`")
        finally:
            sys.setprofile(profiler if callable(profiler) else None)
            if hasattr(profiler, "enable"):  # As cProfile's has, which is no Python function.
                profiler.enable()  # type: ignore[union-attr]
            if was_collecting:
                gc.enable()

    def _event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if self._recorder.is_busy:
            return
        if self._muted is not None:
            if event == "return" and frame is self._muted:
                self._muted = None
        elif frame.f_code is private.APPLY_FUNCTION and event == "call":
            methods = "forward", "setup_context", "backward", "vjp"
            if is_own((function := frame.f_locals["cls"]).__module__):
                self._bind_members(function, methods, is_own_code=True)
            self._recorder.enter_function(frame.f_locals["args"])
        elif frame.f_code is private.APPLY_FUNCTION and event == "return":
            sys.call_tracing(self._leave_function, (argument,))
        elif event == "call":
            self._enter(frame)
        elif event == "c_call":
            self._call_builtin(frame, argument)

    def _leave_function(self, results: Any) -> None:
        """Its backward pass is the user's code too, so that is followed in its turn."""
        sys.setprofile(self._event)
        self._recorder.leave_function(results)

    def _call_builtin(self, frame: types.FrameType, builtin: Any) -> None:
        caller, name = _responsible(frame), builtin.__name__
        if is_own(caller):
            is_setting = name in _SETTINGS.split() and libraries.home_of(builtin) == "torch"
            if is_setting or name in _READERS or not libraries.is_pure(builtin):
                raise _unwatchable(f"{libraries.home_of(builtin)}.{name}", frame)
        elif name in _READERS and caller != "refluent" and _module_of(frame) != "tokenize":
            raise _unwatchable(name, frame)

    def _enter(self, frame: types.FrameType) -> None:
        code, module = frame.f_code, _module_of(frame)
        if module.startswith(_ONE_TIME):
            self._muted = frame
        elif is_own(module):
            self._enter_own(frame)
        elif module == "torch.overrides":
            if code.co_name == "handle_torch_function":
                _check_dispatch(frame)
        elif package_of(module) in libraries.TENSOR_LIBRARIES:
            if package_of(module) != "refluent":
                self._enter_library(frame)
        elif is_own(_responsible(frame)):
            self._enter_standard(frame)

    def _enter_own(self, frame: types.FrameType) -> None:
        code = frame.f_code
        if _module_of(frame.f_back) == "refluent.recurrent.tracing.watcher":
            # PyTorch's function has handed its work to its own name, which has been patched.
            raise _unwatchable(f"{code.co_name} in place of a function of PyTorch's", frame)
        if _only_stores_fields(frame):
            return
        if code not in self._watched:
            kind = _class_of(frame)
            members = [item for base in kind.__mro__ for item in vars(base).items()]
            aliases = [
                name for name, x in members if type(x) is types.FunctionType and x.__code__ is code
            ]
            self._bind_members(kind, [code.co_name, *aliases], is_own_code=True)
        if code not in self._watched and _module_of(frame.f_back) == private.OPERATORS_MODULE:
            # The dispatcher calls what a package registered for an operator that the cell named.
            self._bind(frame.f_globals, code.co_name, is_own_code=True)
        if code not in self._watched and frame.f_back and frame.f_back.f_code in self._watched:
            self._bind_imports(frame.f_back)  # The caller may have just imported it.
        if code not in self._watched:
            raise _unwatchable(f"{code.co_name} by a route that it does not name", frame)
        if not self._is_new(code):
            return
        for name in globals_in(code):
            if name not in frame.f_globals:
                self._bind(frame.f_builtins, name, is_own_code=True)
            elif libraries.is_installed(code):
                self._add_owner(self._bind(frame.f_globals, name, is_own_code=True))
        self._bind_imports(frame)

    def _bind_imports(self, frame: types.FrameType) -> None:
        """Notes what its names stand for, in the modules that it imports and all known so far."""
        code = frame.f_code
        for name in imports_in(code, frame.f_globals.get("__package__") or ""):
            if libraries.is_installed(code) or not is_own(name):
                self._add_owner(sys.modules.get(name))
                self._add_owner(sys.modules.get(package_of(name)))
        names = names_in(code)
        if is_reflective := not names.isdisjoint(("getattr", "hasattr", "vars")):
            names |= {part for part in self._fingerprint.key if type(part) is str}
        for owner in list(self._owners):
            self._bind_members(owner, names, is_own_code=True, even_absent=is_reflective)

    def _enter_library(self, frame: types.FrameType) -> None:
        code, kind, module = frame.f_code, _class_of(frame), _module_of(frame)
        if is_own(_module_of(frame.f_back)):
            is_flag = module.startswith("torch.backends") and code.co_name[:2] == "__"
            if is_flag or code.co_name in _SETTINGS.split():
                raise _unwatchable(f"{module}.{code.co_name}, for a setting", frame)
        if module in ("torch.random", "torch.cuda.random") and code.co_name in _SEEDERS:
            raise refuse("it seeds the generator that it samples from", frame)
        self._note_attributes(frame)
        if module.startswith(private.DISPATCHING_MODULES) or not self._is_new((code, kind)):
            return
        if module == nn.Module.__module__:  # Which only finds the hooks, attributes and `forward`.
            self._bind_members(kind, ["__call__", "forward"], is_own_code=False)
            self._bind_members(nn.Module, [code.co_name], is_own_code=False)
            return
        self._bind_members(kind, [code.co_name], is_own_code=False)
        for name in globals_in(code):
            if _is_code(value := frame.f_globals.get(name)):
                self._bind(frame.f_globals, name, is_own_code=False)
                self._bind_members(value, names_in(code), is_own_code=False)

    def _enter_standard(self, frame: types.FrameType) -> None:
        module, name = _module_of(frame), frame.f_code.co_name
        if module == "os" and name in _LOOKUPS:
            if name == "__getitem__":
                self._variables.add(os.fsdecode(frame.f_locals["key"]))
        elif package_of(module) in libraries.PURE or module == "_collections_abc":
            self._note_attributes(frame)
        else:
            raise _unwatchable(f"{module}.{name}", frame)

    def _note_attributes(self, frame: types.FrameType) -> None:
        """A method of a library's object, such as a scheduler, reads attributes of its own."""
        if id(_first_argument(frame)) in self._fingerprint.foreign:
            self._names |= names_in(frame.f_code)

    def _is_new(self, key: Any) -> bool:
        is_new = key not in self._noted
        self._noted.add(key)
        return is_new

    def _add_owner(self, value: Any) -> None:
        if isinstance(value, types.ModuleType | type) and not any(value is x for x in self._owners):
            self._owners.append(value)

    def _bind_members(
        self, owner: Any, names: Iterable[str], is_own_code: bool, even_absent: bool = False
    ) -> None:
        """Notes what `names` stand for in a module or a class, and in those that they lead to."""
        pending = [owner] if isinstance(owner, types.ModuleType | type) else []
        for owner in pending:
            tables = [vars(owner)]
            if isinstance(owner, type):
                tables = [vars(base) for base in owner.__mro__]
            for name in names:
                depth = next((n for n, table in enumerate(tables) if name in table), None)
                if depth is None:
                    if even_absent and isinstance(owner, types.ModuleType):
                        self._bindings[id(tables[0]), name] = tables[0], name
                    continue
                value = tables[depth][name]
                if not (is_own_code or _is_code(value)):
                    continue
                if isinstance(owner, types.ModuleType):
                    self._bind(tables[0], name, is_own_code)
                elif owner is not Tensor or not _is_fixed(value):
                    for base, table in zip(owner.__mro__, tables[: depth + 1], strict=False):
                        if not libraries.is_native(base):
                            self._bind(table, name, is_own_code, base)
                is_namespace = isinstance(value, types.ModuleType | type)
                if is_namespace and not any(value is other for other in pending):
                    pending.append(value)

    def _bind(self, table: Any, name: str, is_own_code: bool, owner: type | None = None) -> Any:
        self._bindings[id(owner or table), name] = table, name
        value = table.get(name)
        if (is_own_code or _is_code(value)) and not _is_fixed(value):
            self._add_extra(value)
        return value

    def _add_extra(self, value: Any) -> None:
        if id(value) in self._walked or self._fingerprint.reaches(value):
            return
        self._walked.add(id(value))
        self._extras[id(value)] = value
        found = Fingerprint(*self._fingerprint.roots, *self._extras.values(), names=self._names)
        self._names = found.names
        self._watched.update(part for code in found.code for part in nested_code(code))
        for library in found.libraries:
            self._add_owner(library)
        self._sandbox.extend(found)


def _is_code(value: Any) -> bool:
    return callable(value) or isinstance(value, types.ModuleType | property | classmethod)


def _is_fixed(value: Any) -> bool:
    """Whether an object's identity says all that matters, given that calls of it are followed."""
    while isinstance(value, staticmethod | classmethod | property | types.MethodType):
        if isinstance(value, types.MethodType) and is_own(type(value.__self__).__module__):
            return False
        value = value.fget if isinstance(value, property) else value.__func__
    if isinstance(value, types.FunctionType):
        return not is_own(value.__globals__.get("__name__"))
    if value is None or value is os.environ or type(value) in (bool, int, float, complex, str):
        return True
    if isinstance(value, (*_CODE, io.IOBase)):
        return True
    home = getattr(value, "__module__", None) or type(value).__module__
    if callable(value):
        return not is_own(home) and not isinstance(value, functools.partial)
    return package_of(type(value).__module__) == "torch" and not isinstance(value, Tensor)


def _only_stores_fields(frame: types.FrameType) -> bool:
    """Whether a frame runs the constructor that Python wrote for a dataclass or a named tuple."""
    kind = _class_of(frame)
    is_record = dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")
    return is_record and frame.f_code.co_filename == "<string>"


def _check_dispatch(frame: types.FrameType) -> None:
    """Under a mode, a function of PyTorch's calls whatever has its name, be that another one."""
    caller, target = frame.f_back, _first_argument(frame)
    name = caller.f_code.co_name if caller else ""
    if caller and caller.f_globals.get(name) is target and getattr(target, "__name__", "") != name:
        raise _unwatchable(f"{name}, which has been patched", frame)


def _module_of(frame: types.FrameType | None) -> str:
    return "refluent" if frame is None else frame.f_globals.get("__name__") or ""


def _responsible(frame: types.FrameType | None) -> str:
    """The package that a call is made for, looking past Python's own modules."""
    while (package := package_of(_module_of(frame))) in sys.stdlib_module_names - {"__main__"}:
        frame = frame.f_back  # type: ignore[union-attr]
    return package


def _first_argument(frame: types.FrameType) -> Any:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None


def _class_of(frame: types.FrameType) -> type:
    """The class whose method a frame runs, if it runs one."""
    first = _first_argument(frame)
    return first if issubclass(type(first), type) else type(first)


def _unwatchable(what: str, frame: types.FrameType) -> Unfusable:
    return refuse(f"it calls {what.lstrip('_')}, which must run at every step", frame)
