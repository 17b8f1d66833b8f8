"""A launch, and each of its derivatives, as a pure function that every PyTorch transform can take.

All of them are the form `c · Dᵏf(x)[v₁, ..., vₖ]` with one place left open (see `Family`). So the
derivative of one member, in any argument and either mode, is made of other members.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from refluent import _torch_private
from refluent.compiler.ir import Array
from refluent.compiler.passes.grid_barriers import has_grid_barriers
from refluent.simt import mapping, readers
from refluent.simt.differentiation import Differentiation
from refluent.simt.executable import Tensors


class Multilinear(NamedTuple):
    """A member's arguments. With no cotangents and no directions, it is the kernel itself."""

    inputs: Tensors
    notes: Tensors
    cotangents: Tensors | None = None
    directions: tuple[Tensors, ...] = ()
    inner: int = 0  # How many of the directions come before a gradient's open place.

    def groups(self) -> list[Tensors]:
        return [self.inputs, self.notes, self.cotangents or {}, *self.directions]

    def flat(self) -> list[torch.Tensor]:
        return [tensor for group in self.groups() for tensor in group.values()]

    def holding(self, tensors: Sequence[Any]) -> Multilinear:
        """The same keys with other tensors, in the order of `flat`."""
        remaining = iter(tensors)
        x, notes, c, *vs = ({key: next(remaining) for key in group} for group in self.groups())
        return Multilinear(x, notes, None if self.cotangents is None else c, tuple(vs), self.inner)

    @property
    def is_kernel(self) -> bool:
        return self.cotangents is None and not self.directions


@_torch_private.never_compiled
def evaluate(launch: Differentiation, form: Multilinear, totals: Tensors | None = None) -> Tensors:
    """The written arrays, or their tangents, or the active arrays' gradients.

    A gradient may be added to its entry in `totals`, and is then left out.
    """
    given = (form.cotangents or {}, *form.directions)
    if any(_torch_private.is_batched_gradient(x) for group in given for x in group.values()):
        return _evaluate_each(launch, form)
    if not (form.is_kernel or torch.is_grad_enabled() or _torch_private.transforming()):
        return launch.derive(*form, totals)
    tensors = form.flat()
    member = _Signature(launch, form.holding([None] * len(tensors)))
    return dict(zip(member.results, _Member.apply(member, *tensors), strict=False))


def _evaluate_each(launch: Differentiation, form: Multilinear) -> Tensors:
    def of_sample(tensors: Sequence[torch.Tensor]) -> Iterable[torch.Tensor]:
        return evaluate(launch, form.holding(tensors)).values()

    results = _torch_private.map_batched_gradients(of_sample, form.flat())
    return dict(zip(_Signature(launch, form).results, results, strict=True))


class _Signature:
    """What a member is, apart from its tensors."""

    def __init__(self, launch: Differentiation, keys: Multilinear) -> None:
        plan = launch.call.plan
        self.launch = launch
        self.keys = keys
        self.results: Sequence[Array] = plan.outputs if keys.cotangents is None else launch.active
        if keys.is_kernel:
            self.results = [array for _, array in plan.written]
        self.notes: list[Array] = []  # The kernel gives these after its results.


class _Member(torch.autograd.Function):
    @staticmethod
    def forward(member: _Signature, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        form = member.keys.holding(tensors)
        if not form.is_kernel:
            results = member.launch.derive(*form)
            given = set(map(id, tensors))  # Autograd will not save an input that is also a result.
            return tuple(x.clone() if id(x) in given else x for x in results.values())
        dense = {
            array: tensor.clone(memory_format=torch.contiguous_format)
            if array in member.results
            else tensor.contiguous()
            for array, tensor in form.inputs.items()
        }
        notes = member.launch.record(dense)
        member.notes = list(notes)
        return (*(dense[array] for array in member.results), *notes.values())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        member, *tensors = inputs
        form, notes = member.keys.holding(tensors), output[len(member.results) :]
        if form.is_kernel:
            loaded = member.launch.call.plan.translation.loaded
            kept = {array: tensor for array, tensor in form.inputs.items() if array in loaded}
            form = Multilinear(kept, dict(zip(member.notes, notes, strict=True)))
        ctx.member, ctx.keys = member, form.holding([None] * len(form.flat()))
        ctx.mark_non_differentiable(*notes, *(x for x in output if not x.is_floating_point()))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*form.flat())
        ctx.save_for_forward(*form.flat())
        if not (_torch_private.transforming() or _torch_private.saving_through_hooks()):
            readers.register(ctx, form.inputs.values())

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        member, form = ctx.member, ctx.keys.holding(ctx.saved_tensors)
        given = _present(dict(zip(member.results, incoming, strict=False)))
        wanted = member.keys.holding(ctx.needs_input_grad[1:])
        # With the open place filled, the gradient in any other is the form with that one open.
        vs, places = [*form.directions], [*range(len(form.directions))]
        if form.cotangents is not None:
            vs.insert(form.inner, given)
            places = [k + (k >= form.inner) for k in places]
        c = given if form.cotangents is None else form.cotangents
        full = Multilinear(form.inputs, form.notes, c, tuple(vs), len(vs))
        opened = [full, None, full._replace(cotangents=None)]
        opened += [full._replace(directions=(*vs[:k], *vs[k + 1 :]), inner=k) for k in places]
        gradients: list[torch.Tensor | None] = []
        for group, open_form in zip(wanted.groups(), opened, strict=True):
            found = evaluate(member.launch, open_form) if open_form and any(group.values()) else {}
            gradients += [found.get(array) if needed else None for array, needed in group.items()]
        return (None, *gradients)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        member, form = ctx.member, ctx.keys.holding(ctx.saved_tensors)
        x, _notes, c, *vs = map(_present, member.keys.holding(tangents).groups())
        terms = [form._replace(directions=(*form.directions, x))] if x else []
        terms += [form._replace(cotangents=c)] if c else []
        for k, v in enumerate(vs):
            if v:
                terms.append(
                    form._replace(directions=(*form.directions[:k], v, *form.directions[k + 1 :]))
                )
        found = [evaluate(member.launch, term) for term in terms]
        sums = [[term[array] for term in found if array in term] for array in member.results]
        with _torch_private.outer_forward_mode():
            return (*(sum(x[1:], x[0]) if x else None for x in sums), *[None] * len(member.notes))

    @staticmethod
    def vmap(
        info: Any, axes: tuple[int | None, ...], member: _Signature, *tensors: torch.Tensor
    ) -> tuple[tuple[torch.Tensor, ...], int]:
        if not info.batch_size:
            raise ValueError("A kernel cannot be mapped over an empty batch.")
        moved = [
            x if k is None else x.movedim(k, 0) for x, k in zip(tensors, axes[1:], strict=True)
        ]
        form, own_axes = member.keys.holding(moved), member.keys.holding(axes[1:])
        if results := _all_at_once(member, form, own_axes, info.batch_size):
            return results, 0
        pairs = list(zip(tensors, axes[1:], strict=True))
        samples = [
            _Member.apply(member, *(x if axis is None else x.select(axis, k) for x, axis in pairs))
            for k in range(info.batch_size)
        ]
        return tuple(_stack(results) for results in zip(*samples, strict=True)), 0


def _all_at_once(
    member: _Signature, form: Multilinear, axes: Multilinear, samples: int
) -> tuple[torch.Tensor, ...] | None:
    """None for a launch with a journal or a grid's barrier, which are for one sample's grid."""
    launch, plan = member.launch, member.launch.call.plan
    family = launch.family if launch.is_sound else None
    if (family and family.journal.sites) or any(x.aliased for x in plan.shapes):
        return None
    if has_grid_barriers(plan.translation.function):
        return None
    batched = {x for group in axes.groups() for x, axis in group.items() if axis is not None}
    batched.update(x for _, x in plan.written)
    batched.update(() if form.cotangents is None else launch.active)
    call, arrays = mapping.over_samples(launch.call, batched & plan.shapes.keys(), samples)
    whole = Differentiation(call, tuple([arrays[x] for x in launch.active]))
    if family and not (
        whole.is_sound and len(whole.family.races.rivals) == len(family.races.rivals)
    ):
        return None
    verdict: Any = family and family.races.verdict

    def for_all(group: Tensors, own: dict[Array, Any]) -> Tensors:
        found = {}
        for array, x in group.items():
            if array is verdict:  # A race in one sample counts for all.
                found[whole.family.races.verdict] = x if own[array] is None else x.amax(0)
            elif array in arrays:  # Residuals are for one sample's grid.
                is_lacking = array in batched and own[array] is None
                found[arrays[array]] = x.expand(samples, *x.shape) if is_lacking else x
        return found

    x, notes, c, *vs = map(for_all, form.groups(), axes.groups())
    mapped = Multilinear(x, notes, None if form.cotangents is None else c, tuple(vs), form.inner)
    inner = _Signature(whole, mapped.holding([None] * len(mapped.flat())))
    results = _Member.apply(inner, *mapped.flat())
    originals: dict[Array, Any] = {new: old for old, new in arrays.items()}
    member.notes = [originals.get(x, verdict) for x in inner.notes]
    return tuple(
        x.expand(samples, *x.shape) if array is verdict else x
        for x, array in zip(results, (*member.results, *member.notes), strict=True)
    )


def _present(tensors: dict[Array, Any]) -> Tensors:
    return {array: tensor for array, tensor in tensors.items() if tensor is not None}


def _stack(results: Sequence[torch.Tensor]) -> torch.Tensor:
    """Journals can differ in length, and are padded to the longest."""
    if len({result.shape for result in results}) > 1:
        longest = max(result.shape[1] for result in results)
        results = [
            torch.nn.functional.pad(x, (0, 0, 0, 0, 0, longest - x.shape[1])) for x in results
        ]
    return torch.stack(list(results))
