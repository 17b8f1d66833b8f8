"""Layers made of other layers."""

import functools
import itertools
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from refluent._torch_private import module_tables
from refluent.layers.checks import PICK_FROM_TUPLE, check_callable
from refluent.layers.printing import PrintsAsConstructor, spelling

Layer = Callable[..., Any]

_NAME = re.compile(r"(?!\d+$)[^.]+")


class Container(PrintsAsConstructor):
    """Holds modules and plain functions in order, each under its name or its position."""

    def __init__(self, /, *layers: Layer, **named: Layer) -> None:
        super().__init__()
        self._names: tuple[str, ...] = ()
        self._extend([*((None, layer) for layer in layers), *named.items()])

    def _extend(self, entries: Iterable[tuple[str | None, Layer]]) -> None:
        container = type(self).__name__
        for keyword, layer in entries:
            if keyword is not None and (hasattr(self, keyword) or not _NAME.fullmatch(keyword)):
                raise ValueError(
                    f"{container} cannot name a layer {keyword!r}: the name must be no number, "
                    "have no dot, and be one that torch.nn.Module does not use. Choose another."
                )
            numbers = map(str, itertools.count(len(self._names)))
            name = keyword or next(number for number in numbers if number not in self._names)
            check_callable(container, f"layer {name}", layer)
            setattr(self, name, layer)
            self._names += (name,)

    def _entries(self) -> list[tuple[str | None, Layer]]:
        return [(None if name.isdigit() else name, getattr(self, name)) for name in self._names]

    def _name_of(self, key: int | str) -> str:
        container = type(self).__name__
        if isinstance(key, str):
            if key not in self._names:
                raise KeyError(f"{container} has no layer {key!r}, only {list(self._names)}.")
            return key
        if not hasattr(key, "__index__"):
            raise TypeError(f"{container} expected a layer's position or name, got {key!r}.")
        if not -len(self) <= key < len(self):
            raise IndexError(f"{container} has {len(self)} layers, and so no layer {key}.")
        return self._names[key]

    def constructor_arguments(self) -> list[tuple[str | None, Any]]:
        return self._entries()

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[Layer]:
        _, _, modules = module_tables(self)
        return iter([modules[n] if n in modules else getattr(self, n) for n in self._names])

    def __getitem__(self, key: int | str) -> Any:
        return getattr(self, self._name_of(key))

    def __setitem__(self, key: int | str, layer: Layer) -> None:
        name = self._name_of(key)
        check_callable(type(self).__name__, f"layer {name}", layer)
        # Modules are registered again in order, so that `parameters()` keeps to the layers' order.
        layers = dict(zip(self._names, self, strict=True)) | {name: layer}
        for each_name, each_layer in layers.items():
            delattr(self, each_name)
            setattr(self, each_name, each_layer)


class Chain(Container):
    """Calls modules and plain functions one after another, passing each result on as it is.

    Every argument of the call goes to the first layer. An index or a name gives a layer, and a
    slice gives a `Chain` of the same layers.

    >>> model = Chain(Dense(4, 8, torch.relu), torch.tanh, head=Dense(8, 2))
    >>> model[:2](torch.ones(5, 4)).shape, model["head"] is model.head
    (torch.Size([5, 8]), True)
    """

    def forward(self, x: Any, /, *more: Any, **options: Any) -> Any:
        if not self._names and (more or options):
            raise TypeError("An empty Chain takes one input, which it returns.")
        for position, layer in enumerate(self):
            try:
                x = layer(x) if position else layer(x, *more, **options)
            except Exception as error:
                if not torch.compiler.is_compiling():
                    name = self._names[position]
                    error.add_note(f"In layer {name} of a Chain: {spelling(layer).split('(')[0]}")
                    if position and isinstance(x, tuple) and PICK_FROM_TUPLE not in str(error):
                        error.add_note(f"It got a tuple. {PICK_FROM_TUPLE}")
                raise
        return x

    def append(self, layer: Layer) -> "Chain":
        """Adds a layer at the end, and returns the chain."""
        self._extend([(None, layer)])
        return self

    def add_module(self, name: str, module: nn.Module | None) -> None:
        """As in `torch.nn.Sequential`, a module under a new name becomes the last layer."""
        super().add_module(name, module)
        if name not in self._names:
            self._names += (name,)

    def __getitem__(self, key: int | str | slice) -> Any:
        if not isinstance(key, slice):
            return super().__getitem__(key)
        part = Chain()
        part.training = self.training
        part._extend(self._entries()[key])
        return part


class Parallel(Container):
    """Computes `connection(*results)` from the results of its layers.

    One input goes to every layer. Several, or a tuple of them, go one to each layer, or all through
    the only layer. With `connection=None` the results are returned as a tuple.

    >>> Parallel(torch.add, Dense(4, 2), Dense(3, 2))(torch.ones(4), torch.ones(3)).shape
    torch.Size([2])
    """

    def __init__(self, connection: Layer | None, /, *layers: Layer, **named: Layer) -> None:
        if connection is not None:
            check_callable("Parallel", "connection", connection)
        if not layers and not named:
            raise ValueError("Parallel expected a connection and then at least one layer.")
        super().__init__()
        self.connection = connection
        self._extend([*((None, layer) for layer in layers), *named.items()])

    def forward(self, *inputs: Any) -> Any:
        if len(inputs) == 1 and type(inputs[0]) is tuple:
            inputs = inputs[0]
        layers = list(self)
        if len(inputs) == 1:
            results = [layer(inputs[0]) for layer in layers]
        elif len(inputs) == len(layers):
            results = [layer(x) for layer, x in zip(layers, inputs, strict=True)]
        elif inputs and len(layers) == 1:
            results = [layers[0](x) for x in inputs]
        else:
            raise ValueError(
                f"Parallel with {len(layers)} layers expected one input, or one for each layer, "
                f"got {len(inputs)}."
            )
        if self.connection is None:
            return tuple(results)
        try:
            return self.connection(*results)
        except TypeError as error:
            if not torch.compiler.is_compiling():
                error.add_note(
                    "Parallel's first argument is the connection, such as torch.add, which it "
                    f"calls with one argument for each of its {len(results)} results"
                )
            raise

    def constructor_arguments(self) -> list[tuple[str | None, Any]]:
        return [(None, self.connection), *self._entries()]


class Maxout(Container):
    """The elementwise maximum of its layers' results on one input.

    >>> Maxout(torch.neg, torch.relu)(torch.tensor([-1.0, 2.0]))
    tensor([1., 2.])
    """

    def __init__(self, /, *layers: Layer, **named: Layer) -> None:
        if not layers and not named:
            raise ValueError("Maxout expected at least one layer.")
        super().__init__(*layers, **named)

    def forward(self, x: Any) -> Tensor:
        return functools.reduce(torch.maximum, [layer(x) for layer in self])


class SkipConnection(PrintsAsConstructor):
    """Computes `connection(layer(x), x)`, by default their sum.

    >>> SkipConnection(torch.square)(torch.tensor(3.0))
    tensor(12.)
    """

    def __init__(self, layer: Layer, connection: Layer = operator.add) -> None:
        super().__init__()
        check_callable("SkipConnection", "layer", layer)
        check_callable("SkipConnection", "connection", connection)
        self.layer = layer
        self.connection = connection

    def forward(self, x: Any) -> Any:
        return self.connection(self.layer(x), x)

    def constructor_arguments(self) -> list[tuple[str | None, Any]]:
        return [(None, self.layer), (None, self.connection)]


def outputs(result: tuple[Any, Any]) -> Any:
    """Picks every step's output from a recurrent layer's `(outputs, state)`.

    >>> rf.Chain(rf.GRU(3, 5), outputs)(torch.randn(20, 4, 3)).shape
    torch.Size([20, 4, 5])
    """
    return _pair("outputs", result)[0]


def last_state(result: tuple[Any, Any]) -> Any:
    """Picks the final state, as the layer gave it, from a recurrent layer's `(outputs, state)`.

    >>> rf.Chain(rf.GRU(3, 5), last_state)(torch.randn(20, 4, 3)).shape
    torch.Size([1, 4, 5])
    """
    return _pair("last_state", result)[1]


def _pair(caller: str, result: Any) -> tuple[Any, Any]:
    # Indexing a tensor would succeed, and quietly pick a time step.
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(
            f"rf.{caller} expected a recurrent layer's (outputs, state), got "
            f"{type(result).__name__}. Put it straight after the recurrent layer."
        )
    return result[0], result[1]
