"""`RNN`, `GRU` and `LSTM`: `torch.nn`'s layers, as ordinary cells on the shared machinery."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.rnn import PackedSequence

from refluent import _torch_private as private
from refluent.compiler.errors import ToolchainError
from refluent.recurrent import choice, modes, nests
from refluent.recurrent.engine import Explanation
from refluent.recurrent.errors import RecurrenceError, Unfusable
from refluent.recurrent.folding import FoldTable
from refluent.recurrent.schedules import vendor
from refluent.recurrent.stack import Stack
from refluent.runtime import is_capturing, node

_RESTORE = "rf.restore_recurrent(model) gives PyTorch's own layers back."


class StockLayer(nn.RNNBase):
    """What the three layers share. Their parameters are PyTorch's own, made by its base class.

    None derives from its `original`, because `torch.compile` refuses any instance of that.
    """

    original: ClassVar[type[nn.RNNBase]]

    def __init__(self, mode: str, *args: Any, schedule: str | None, **kwargs: Any) -> None:
        choice.check_name(schedule, is_stock=True)
        super().__init__(mode, *args, **kwargs)
        self.schedule = schedule

    def forward(
        self,
        input: Any,
        hx: Any = None,
        lengths: Tensor | None = None,  # The TorchScript exporter passes every default by position.
        resets: Tensor | None = None,
        reset_state: Any = None,
    ) -> tuple[Any, Any]:
        """As `torch.nn`'s, with the masks of `Recurrence`. `reset_state` is shaped like `hx`."""
        is_eager = type(input) is Tensor and not torch.compiler.is_compiling()
        if is_eager and reset_state is None and node.can_replay():
            if resets is None and (table := self._fold_table(input, lengths)):
                with contextlib.suppress(Unfusable, ToolchainError):
                    return self._as_one_node(input, hx, lengths, None, table)
            return self._as_one_node(input, hx, lengths, resets)
        if isinstance(input, fx.Proxy):
            return self._call_in_fx_graph(input, hx, lengths, resets, reset_state)
        is_plain = lengths is None and resets is None
        if is_plain and vendor.is_exporting() and not self._exports_unrolled():
            return self.original.forward(self, input, hx)
        stack = Stack(*self._settings(input))
        return stack.run(self.all_weights, input, hx, lengths, resets, reset_state)

    def explain(self, input: Tensor | PackedSequence, hx: Any = None, **masks: Any) -> Explanation:
        """How the first layer of that call would run: `.fused`, `.schedule` and `.reason`."""
        return Stack(*self._settings(input)).explain(self.all_weights, input, hx, **masks)

    def _fold_table(self, input: Tensor, lengths: Any) -> FoldTable | None:
        if type(lengths) is not Tensor or input.ndim != 3 or is_capturing(input.device):
            return None
        x, weight = input.transpose(0, int(self.batch_first)), private.recurrent_weights(self)[1]
        return Stack(*self._settings(input)).fold_table(weight, x, lengths)

    def _as_one_node(
        self, input: Tensor, hx: Any, lengths: Any, resets: Any, table: Sequence[Tensor] = ()
    ) -> tuple[Any, Any]:
        """Every microsecond here counts in a short call, so it takes nests apart by hand."""
        is_pair = type(hx) is tuple
        state = hx if is_pair else () if hx is None else (hx,)
        masks = (
            []
            if table or (lengths is None and resets is None)
            else [x for x in (lengths, resets) if x is not None]
        )
        tensors = [*table, input, *state, *masks, *private.recurrent_weights(self)]
        given = lengths is not None and not table, resets is not None, len(table)
        key = self._settings(input), is_pair, len(state), *given
        if not (results := node.replay(key, tensors)):
            if table:
                Stack(*key[0]).prepare_for_capture(self.all_weights, input, hx, lengths)
            results = node.record(key, partial(_run_flat, *key), tensors)
        ys, *ends = results[0]
        return ys, tuple(ends) if len(ends) > 1 else ends[0]

    def __prepare_scriptable__(self) -> NoReturn:
        raise RecurrenceError(f"TorchScript cannot compile Refluent's layers. {_RESTORE}")

    def _call_in_fx_graph(self, input: fx.Proxy, *others: Any) -> Any:
        """Records the whole call as one node, as `torch.fx` does for PyTorch's own layers."""
        tracer: Any = input.tracer
        if self is tracer.root or private.module_hooks(self):  # The hooks would run twice.
            raise RecurrenceError(
                f"torch.fx takes this layer only within a model, and with no hooks. {_RESTORE}"
            )
        # Defaults are left out, so that the graph also runs after `restore_recurrent`.
        names = "hx", "lengths", "resets", "reset_state"
        given = {name: x for name, x in zip(names, others, strict=True) if x is not None}
        return tracer.create_proxy("call_module", tracer.path_of_module(self), (input,), given)

    def _exports_unrolled(self) -> bool:
        """ONNX's LSTM operator has no projection."""
        return bool(self.proj_size) and torch.onnx.is_in_onnx_export()

    def _settings(self, input: Any) -> tuple[Any, ...]:
        """The fields of a `Stack`."""
        data = input.data if isinstance(input, PackedSequence) else input
        is_casting = isinstance(data, torch.Tensor) and private.is_any_autocast_enabled()
        return (
            self.mode, self.input_size, self.hidden_size, self.num_layers, self.bias,
            self.batch_first, self.dropout, self.bidirectional, self.proj_size, self.training,
            self.schedule, modes.autocast_dtype(data.device) if is_casting else None,
        )  # fmt: skip

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", schedule={self.schedule!r}" if self.schedule else "")


def _run_flat(
    settings: tuple[Any, ...],
    is_pair: bool,
    parts: int,
    has_lengths: bool,
    has_resets: bool,
    table_size: int,
    tensors: Sequence[Tensor],
) -> node.Results:
    stack, (input, *rest) = Stack(*settings), tensors[table_size:]
    state = [rest.pop(0) for _ in range(parts)]
    hx = tuple(state) if is_pair else next(iter(state), None)
    masks = [rest.pop(0) if is_given else None for is_given in (has_lengths, has_resets)]
    each = len(rest) // (stack.num_layers * (1 + stack.bidirectional))
    weights = [rest[start : start + each] for start in range(0, len(rest), each)]
    if table_size:
        return nests.flatten(stack.run_folded(weights, input, hx, FoldTable(*tensors[:table_size])))
    return nests.flatten(stack.run(weights, input, hx, *masks))


class RNN(StockLayer):
    """`torch.nn.RNN`, with `lengths`, `resets`, `explain` and `schedule`.

    >>> ys, h = RNN(8, 32, nonlinearity="relu")(torch.randn(100, 4, 8))
    """

    original = nn.RNN

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        schedule: str | None = None,
        **kwargs: Any,
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise RecurrenceError(f'nonlinearity must be "tanh" or "relu", not {nonlinearity!r}.')
        _refuse_projection(kwargs)
        sizes = input_size, hidden_size, num_layers
        super().__init__(f"RNN_{nonlinearity.upper()}", *sizes, *args, schedule=schedule, **kwargs)
        self.nonlinearity = nonlinearity


class GRU(StockLayer):
    """`torch.nn.GRU`, with `lengths`, `resets`, `explain` and `schedule`.

    >>> ys, h = GRU(8, 32)(torch.randn(100, 4, 8), lengths=torch.tensor([100, 7, 0, 55]))
    """

    original = nn.GRU

    def __init__(self, *args: Any, schedule: str | None = None, **kwargs: Any) -> None:
        _refuse_projection(kwargs)
        super().__init__("GRU", *args, schedule=schedule, **kwargs)


class LSTM(StockLayer):
    """`torch.nn.LSTM`, with `lengths`, `resets`, `explain` and `schedule`.

    >>> ys, (h, c) = LSTM(8, 32, num_layers=2, bidirectional=True)(torch.randn(100, 4, 8))
    """

    original = nn.LSTM
    # What `nn.LSTM` adds to its base class. Its `forward`, which exporters are given, calls them.
    check_forward_args = nn.LSTM.check_forward_args  # type: ignore[assignment]
    get_expected_cell_size = nn.LSTM.get_expected_cell_size
    permute_hidden = nn.LSTM.permute_hidden  # type: ignore[assignment]

    def __init__(self, *args: Any, schedule: str | None = None, **kwargs: Any) -> None:
        super().__init__("LSTM", *args, schedule=schedule, **kwargs)


def _refuse_projection(kwargs: dict[str, Any]) -> None:
    if "proj_size" in kwargs:
        raise RecurrenceError("proj_size is only for LSTM, not for RNN or GRU.")
