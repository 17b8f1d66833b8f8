"""A call on whole tensors as a function of a flat list, which can be recorded or compiled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from refluent.recurrent import nests
from refluent.recurrent.sequences import Sequences
from refluent.recurrent.tracing.fingerprint import Fingerprint
from refluent.recurrent.whole.plan import WholePlan
from refluent.runtime import node


@dataclass
class FlatCall:
    """Takes the tensors of `arguments_of`. `template` has the rest of the call's sequences."""

    plan: WholePlan
    structure: nests.Structure
    template: Sequences

    def run(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], nests.Structure]:
        inputs, state, reset_state, live, resets, context, own = nests.rebuild(
            self.structure, tensors
        )
        sequences = replace(
            self.template,
            inputs=inputs,
            state=state,
            reset_state=reset_state,
            live=live,
            resets=resets,
        )
        externals = dict(zip(self.plan.externals, own, strict=True))
        return nests.flatten(self.plan.compute(externals, (), sequences, context)[:2])


def arguments_of(sequences: Sequences, context: Any, externals: list[Tensor]) -> Any:
    masks = sequences.reset_state, sequences.live, sequences.resets
    return nests.flatten((sequences.inputs, sequences.state, *masks, context, externals))


def template_of(sequences: Sequences) -> Sequences:
    return Sequences([], sequences.structure, reverse=sequences.reverse, shared=sequences.shared)


def run_whole(plan: WholePlan, fingerprint: Fingerprint, sequences: Sequences, context: Any) -> Any:
    """A length that has come before is replayed from a record, with little work on the host."""
    first = sequences.inputs[0]
    if first.size(0) not in plan.recordable or not node.can_replay():
        return plan.run(fingerprint, sequences, context)
    own = [fingerprint.tensors[number] for number in plan.externals]
    tensors, structure = arguments_of(sequences, context, own)
    if not (results := node.replay(key := (plan, sequences.reverse, structure), tensors)):
        results = node.record(key, FlatCall(plan, structure, template_of(sequences)).run, tensors)
    return nests.rebuild(results[1], results[0])
