"""Finds, for each leaf of a nest, what stands in its place in another nest."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from refluent.tree.nest import Nest, Path, is_array, spell_path
from refluent.tree.nodes import kind_of

UNLISTED = object()
"""Stands for a module's tensor that is no parameter, where a dict stands for the module."""


def counterparts(nest: Nest, other: Any) -> dict[int, Any]:
    """The node of `other` at the first place of each tensor and each stopped node of `nest`."""
    if isinstance(nest.root, nn.Module) and type(other) is tuple:
        raise TypeError(
            "fmap got a tuple beside a module. rf.gradient returns one entry for each argument: "
            "write `(grads,) = rf.gradient(f, model)`."
        )
    matcher = _Matcher(nest)
    matcher.match(nest.root, other, ())
    for key, leaf in nest.leaves.items():
        if key not in matcher.found and (key in nest.stopped or is_array(leaf.node)):
            raise ValueError(
                f"fmap expected nests of one structure, but {spell_path(leaf.path)} is only in "
                "the first."
            )
    return matcher.found


class _Matcher:
    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        self.found: dict[int, Any] = {}

    def match(self, node: Any, other: Any, path: Path) -> None:
        if id(node) in self.found:
            return
        self.found[id(node)] = other
        branch, other_kind = self.nest.branches.get(id(node)), kind_of(other)
        if branch is None or other_kind is None:
            return
        node = branch.node
        if isinstance(node, nn.Module) and isinstance(other, Mapping):
            self._match_by_name(node, other, path)
            return
        if isinstance(node, nn.Module) and isinstance(other, nn.Module):
            own, theirs = (
                dict(m.named_parameters(recurse=False, remove_duplicate=False))
                for m in (node, other)
            )
            self._check_nothing_extra(own, theirs, path)
        children, others = branch.children, other_kind.children(other)
        if isinstance(node, list | tuple | dict):
            self._check_nothing_extra(children, others, path)
        if isinstance(node, Optimizer) and isinstance(other, Optimizer):
            # The state is keyed by parameters, so those must be matched before it.
            self.match(node.param_groups, other.param_groups, (*path, "param_groups"))
        for key, child in children.items():
            other_key = self.found.get(id(key)) if isinstance(key, Tensor) else key
            if other_key in others:
                self.match(child, others[other_key], (*path, key))

    def _match_by_name(self, module: nn.Module, named: Mapping[str, Any], path: Path) -> None:
        """Lets a dict like `named_parameters()` or `state_dict()` stand for a module."""
        parameters = dict(module.named_parameters(remove_duplicate=False))
        buffers = dict(module.named_buffers(remove_duplicate=False))
        if not named.keys() <= parameters.keys() | buffers.keys():
            self._check_nothing_extra(parameters | buffers | module.state_dict(), named, path)
        for name, tensor in (parameters | buffers).items():
            if name in named:
                self.found.setdefault(id(tensor), named[name])
        for key, leaf in Nest(module).leaves.items():
            if is_array(leaf.node) and not isinstance(leaf.node, nn.Parameter):
                self.found.setdefault(key, UNLISTED)

    @staticmethod
    def _check_nothing_extra(children: Mapping, others: Mapping, path: Path) -> None:
        for key, other in others.items():
            if not isinstance(key, Tensor) and key not in children and Nest(other).tensors():
                raise ValueError(
                    f"fmap expected nests of one structure, but {spell_path((*path, key))} is "
                    "missing from the first."
                )
