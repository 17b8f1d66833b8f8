"""`jit`, and the kernel that it makes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, overload

import torch
from torch.compiler import is_dynamo_compiling

from refluent import _torch_private
from refluent.compiler.errors import DerivativeError, LaunchError
from refluent.compiler.frontend import ArrayCaptured, DeviceFunction
from refluent.runtime.script import Attempt
from refluent.simt import explicit, foreign, inspection, operators, signature, tracing
from refluent.simt.geometry import Request
from refluent.simt.launching import launch
from refluent.simt.planner import CAPTURED, Planner, SourcePlanner

# Numba's options that change nothing here: calls are always inlined, and code is always cached.
_WITHOUT_EFFECT = frozenset(
    {"device", "inline", "forceinline", "fastmath", "cache", "opt", "lineinfo", "max_registers"}
    | {"launch_bounds", "lto"}
)

_MOST_REMEMBERED = 256
_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter, int, float, bool})

_DERIVATIVE = "it runs under torch.func, in forward mode, or as vjp or jvp"
_INSTEAD_OF_A_DERIVATIVE = "Use torch.autograd.grad in a trace, and torch.func.jvp for linearize."

Run = Callable[[Planner, Request, list[Any]], None]


class Launchable:
    """Something to launch as `it[blocks, threads](...)` or `it.forall(n)(...)`."""

    def __init__(self, kernel: Kernel, run: Run) -> None:
        self._kernel = kernel
        self._run = run
        self._launches: dict[Any, Launch] = {}

    def __getitem__(self, configuration: Any) -> Launch:
        """`[blocks, threads]`, then optionally a stream and the bytes of dynamic shared memory."""
        if known := self._known(configuration):
            return known
        if not isinstance(configuration, tuple) or not 2 <= len(configuration) <= 4:
            raise LaunchError(
                f"A launch is configured as kernel[blocks, threads], not with {configuration!r}.",
                remedy="kernel.forall(n) chooses both, for n threads.",
            )
        blocks, threads, stream, shared_bytes = (*configuration, 0, 0)[:4]
        return self._new(configuration, (blocks, threads, shared_bytes, False), stream)

    def forall(self, count: Any, tpb: Any = 0, stream: Any = 0, sharedmem: int = 0) -> Launch:
        """A thread for each of `count` elements, or for each element of a shape of up to 3 axes.

        A kernel that asks only for `grid` gets exactly these threads. One that looks at its block
        or at `gridsize` gets whole blocks, of `tpb` threads if given, and needs its usual guard.
        """
        key = count, tpb, stream, sharedmem, True
        return self._known(key) or self._new(key, (count, tpb, sharedmem, True), stream)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        name = self._kernel.py_func.__name__
        written = name if self is self._kernel else f"{name}.{self._run.__name__}"
        raise LaunchError(
            f"From Python, {written} must be launched, with a number of threads.",
            remedy=f"Write {written}.forall(n)(...) or {written}[blocks, threads](...). "
            f"{name}.py_func is the plain function.",
        )

    def _known(self, key: Any) -> Launch | None:
        try:
            return None if is_dynamo_compiling() else self._launches.get(key)
        except TypeError:  # It holds a list.
            return None

    def _new(self, key: Any, sizes: tuple[Any, ...], stream: Any) -> Launch:
        if _torch_private.tracing():
            return Launch(self._kernel, self._run, tracing.request(*sizes), stream)
        tracing.refuse_proxies(sizes)
        launch = Launch(self._kernel, self._run, Request.checked(*sizes), stream)
        if not stream and _is_immutable(key):
            if len(self._launches) >= _MOST_REMEMBERED:
                self._launches.clear()
            self._launches[key] = launch
        return launch


def _is_complex(argument: Any) -> bool:
    return isinstance(argument, torch.Tensor) and argument.is_complex()


def _is_immutable(sizes: Any) -> bool:
    return all(map(_is_immutable, sizes)) if isinstance(sizes, tuple) else isinstance(sizes, int)


@dataclass(slots=True)
class Launch:
    """A kernel with the shape of its launch. Call it with the kernel's arguments."""

    kernel: Kernel
    run: Run
    request: Request
    stream: Any
    recent: list[Attempt] = field(default_factory=list, repr=False, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Launch, (self.kernel, self.run, self.request, self.stream)

    def __call__(self, *arguments: Any, **named: Any) -> None:
        if not (named or is_dynamo_compiling()):
            for attempt in self.recent:
                if attempt(arguments):
                    return None
        if not _torch_private.tracing():
            return self._capturing(arguments, named)
        kernel = self.kernel
        leaves = kernel.leaves(arguments, named, kernel.planner.captured)
        if _torch_private.jit_tracing():
            raise operators.not_for_jit_trace(kernel.planner)
        if self.run is not launch or _torch_private.transforming():
            obstacle: str | None = _DERIVATIVE
        elif self.stream:
            obstacle = "it names a stream"
        else:
            obstacle = tracing.launch(kernel.planner, self.request, leaves)
        if obstacle is not None:
            if is_dynamo_compiling():
                _torch_private.break_graph(self._not_recorded(obstacle))
            torch.compiler.disable(self._outside_the_graph)(leaves, obstacle)

    @_torch_private.never_compiled
    def _capturing(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        """Passes the device arrays that the kernel reads by name as further arguments."""
        planner = self.kernel.planner
        passed, found = planner.captured, list[Any]()
        while True:
            token = CAPTURED.set(passed)
            try:
                self._eagerly(self.kernel.leaves(arguments, named, passed))
            except ArrayCaptured as missing:
                if any(x is missing.array for x in found):
                    raise
                found.append(missing.array)
                passed = tuple(found)
            else:
                planner.captured = passed
                return
            finally:
                CAPTURED.reset(token)

    def _outside_the_graph(self, leaves: list[Any], obstacle: str) -> None:
        """`torch.compile` breaks its graph here. Any other tracer would leave the launch out."""
        if _torch_private.tracing():
            reason, position = self._not_recorded(obstacle), self.kernel.position
            if obstacle == _DERIVATIVE:
                raise DerivativeError(reason, position, _INSTEAD_OF_A_DERIVATIVE)
            raise LaunchError(reason, position, "Pass tensors and numbers, and launch on stream 0.")
        return self._eagerly(leaves)

    def _not_recorded(self, obstacle: str) -> str:
        return f"A graph cannot record kernel {self.kernel.planner.name} here, because {obstacle}."

    @_torch_private.never_compiled
    def _eagerly(self, leaves: list[Any]) -> None:
        planner, request = self.kernel.planner, self.request
        plain = _PLAIN.issuperset(map(type, leaves)) or not any(map(foreign.is_foreign, leaves))
        if self.stream or not plain:
            tracing.refuse_proxies(leaves)
            with foreign.on_stream(self.stream), foreign.adopted(planner, request, leaves) as ours:
                self.run(planner, request, ours)
        elif self.run is launch and not self.kernel.py_func.__code__.co_kwonlyargcount:
            launch(planner, request, leaves, self.recent)
        else:
            self.run(planner, request, leaves)


class Kernel(DeviceFunction, Launchable):
    """A function that `jit` compiles. Launch it, or call it from another one."""

    def __init__(self, function: Callable[..., Any], *, boundscheck: bool, debug: bool) -> None:
        DeviceFunction.__init__(self, function)
        Launchable.__init__(self, self, launch)
        self.planner = SourcePlanner(self, boundscheck=boundscheck, debug=debug)
        self.vjp = Launchable(self, explicit.vjp)
        self.jvp = Launchable(self, explicit.jvp)

    def __repr__(self) -> str:
        return f"<kernel {self.py_func.__qualname__}>"

    def __reduce__(self) -> str:
        """Pickled by name, as a function is."""
        return self.py_func.__qualname__

    def __deepcopy__(self, memo: dict[int, Any]) -> Kernel:
        return self

    def compile(
        self, *arguments: Any, target: str = "cpu", mode: str = "primal"
    ) -> inspection.CompiledKernel:
        """Compiles without launching, and with no need for the hardware.

        Tensors stand for their types. `target` is "cpu", or an architecture such as "sm_90" or
        "gfx942". `mode` is "primal", "vjp" or "jvp", and `Duplicated` marks the active arguments.

        >>> print(kernel.compile(Duplicated(x, x), Duplicated(y, y), mode="vjp").source)
        """
        leaves = self.leaves(arguments, {}, self.planner.captured)
        return inspection.compile_kernel(self.planner, leaves, target, mode)

    def leaves(
        self, arguments: tuple[Any, ...], named: dict[str, Any], captured: tuple[Any, ...]
    ) -> list[Any]:
        """The arguments in the parameters' order, with defaults filled in and tuples flattened."""
        code = self.py_func.__code__
        if named or len(arguments) != code.co_argcount or code.co_kwonlyargcount:
            parameters = inspect.signature(self.py_func)
            try:
                bound = parameters.bind(*arguments, **named)
            except TypeError as error:
                reason = f"Kernel {self.py_func.__name__}{parameters} was called wrongly: {error}."
                is_method = code.co_varnames[:1] == ("self",)
                remedy = "A kernel gets no self: pass it the tensors." if is_method else None
                raise LaunchError(reason, self.position, remedy) from None
            bound.apply_defaults()
            arguments = (*bound.args, *bound.kwargs.values())
        arguments += captured
        if _PLAIN.issuperset(map(type, arguments)) and not any(map(_is_complex, arguments)):
            return list(arguments)
        return signature.leaves(arguments)


@overload
def jit(function: Callable[..., Any], /, **options: Any) -> Kernel: ...
@overload
def jit(function: Any = None, /, **options: Any) -> Callable[[Callable[..., Any]], Kernel]: ...
def jit(
    function: Any = None, /, *, boundscheck: bool = True, debug: bool = False, **options: Any
) -> Any:
    """Makes a kernel, or a function for kernels to call, from Python in Numba's CUDA dialect.

    `boundscheck=False` drops the checks on indices. `debug=True` runs launches in the interpreter,
    which reports races, reads of what was never set, and mismatched barriers. A signature and
    Numba's other options are accepted and not needed: types come from the arguments.

    >>> @simt.jit
    ... def square(x, y):
    ...     i = simt.grid(1)
    ...     if i < x.size:
    ...         y[i] = x[i] ** 2
    >>> square.forall(len(x))(x, y)
    """
    if unknown := sorted(options.keys() - _WITHOUT_EFFECT):
        raise TypeError(f"jit has no option {unknown[0]!r}. Its own are boundscheck and debug.")

    def decorate(function: Callable[..., Any]) -> Kernel:
        return Kernel(function, boundscheck=boundscheck is not False, debug=bool(debug))

    is_signature = function is None or isinstance(function, str | list | tuple)
    return decorate if is_signature or hasattr(function, "return_type") else decorate(function)
