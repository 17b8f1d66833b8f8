"""The order of the passes, from the front end's IR to a back end's.

Each stage's result is kept, so the stages are functions of their own:

    kernel = prepare(as_written)
    code = kernel, or one of its derivatives from `derivatives.Family(kernel, ...)`
    lowered = lower(for_launch(code, ...).function, capabilities)
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from refluent.compiler.analysis.sites import sites_of
from refluent.compiler.capabilities import Capabilities
from refluent.compiler.derivatives.tape import TapeLayout, is_tape
from refluent.compiler.ir import Array, Function, Value
from refluent.compiler.passes.block_reduction import reduce_within_blocks
from refluent.compiler.passes.contract import contract
from refluent.compiler.passes.converge import converge
from refluent.compiler.passes.countdowns import align_within_warps
from refluent.compiler.passes.dead_code import remove_dead_code
from refluent.compiler.passes.exact_sums import sum_exactly
from refluent.compiler.passes.exchanges import use_exchanges
from refluent.compiler.passes.expand import without_rules
from refluent.compiler.passes.flatten import Lowered, flatten
from refluent.compiler.passes.grid_barriers import has_grid_barriers, with_counter
from refluent.compiler.passes.launches import in_waves, with_shared_size
from refluent.compiler.passes.narrow import narrow
from refluent.compiler.passes.optimise import has_loops, optimise, tidy
from refluent.compiler.passes.prefetch import prefetch_loads
from refluent.compiler.passes.privatise import only_added_to, privatise
from refluent.compiler.passes.sinking import sink_loads
from refluent.compiler.passes.software_pipeline import pipeline_loads
from refluent.compiler.passes.spill import spill
from refluent.compiler.passes.staging import stage_loads
from refluent.compiler.passes.stencil_sums import sum_along_rows
from refluent.compiler.passes.stretches import mark_stretches
from refluent.compiler.passes.swizzle import swizzle_blocks
from refluent.compiler.passes.ties import break_ties_alike
from refluent.compiler.passes.vectorise import vectorise_accesses
from refluent.compiler.passes.versioning import version_loops, version_whole
from refluent.compiler.passes.warp_copies import without_atomics
from refluent.compiler.passes.warp_sums import sum_within_warps
from refluent.compiler.passes.whiles import count_whiles


def prepare(function: Function) -> Function:
    """What is launched and differentiated. Nothing after this changes how a result is rounded."""
    return remove_dead_code(contract(break_ties_alike(optimise(count_whiles(function)))))


class ForLaunch(NamedTuple):
    """A function with the parameters that a launch adds. The passes that add them explain them."""

    function: Function
    tapes: TapeLayout
    wave: tuple[Value, ...]
    shared_size: Value
    copies: dict[Array, Array]


def for_launch(
    function: Function, *, sums: Collection[Array], any_grid: bool, compact: bool
) -> ForLaunch:
    """Gives tapes their memory, and blocks their own copies of those `sums` that allow it."""
    added_to = only_added_to(function) if sums else ()
    sums = [x for x in sums if x in added_to]
    own = sites_of(function, sums)  # Few threads add to any one element of these.
    crowded = [x for x in sums if x not in own]
    function = sum_along_rows(function, [x for x in sums if x.shadow_of])
    tapes = TapeLayout(filter(is_tape, function.arrays()), compact)
    function, wave = in_waves(function) if tapes.arrays or any_grid else (function, ())
    function, shared_size = with_shared_size(tapes.apply(function))
    function, copies = privatise(function, crowded)
    return ForLaunch(function, tapes, wave, shared_size, copies)


def lower(
    function: Function,
    target: Capabilities,
    few_threads: bool = False,
    is_exact: bool = False,
    room: tuple[int, int] | None = None,
) -> Lowered:
    """`backends.base` lists what the result promises, and `simt.executable.Choices` the options."""
    function = arrange_accesses(_then(optimise, without_rules, function), target, few_threads)
    function, limbs = sum_exactly(function) if is_exact else (function, {})
    function, spilled = spill(function, *room) if room else (function, {})
    function = _then(tidy, partial(converge, whole_block=not target.warps), function)
    function, arrivals = with_counter(function) if has_grid_barriers(function) else (function, None)
    function = tidy(narrow(function))
    if has_loops(function):
        function = version_loops(mark_stretches(function), target)
        function = prefetch_loads(function) if few_threads else function
        function = use_exchanges(function) if target.contended_atomics else function
    elif target.warps:
        function = version_whole(function, target)
    return replace(
        flatten(without_atomics(function)), limbs=limbs, spilled=spilled, arrivals=arrivals
    )


def arrange_accesses(
    function: Function, target: Capabilities, few_threads: bool = False
) -> Function:
    """Has threads share their sums and loads, and makes each thread's own accesses wide."""
    if target.warps:
        function = sink_loads(function)
        summed = sum_within_warps(align_within_warps(reduce_within_blocks(function)))
        function = function if summed is function else optimise(converge(summed))
        function = _then(optimise, stage_loads, function)
    function = _then(optimise, partial(vectorise_accesses, target=target), function)
    function = _then(tidy, pipeline_loads, function) if few_threads else function
    return swizzle_blocks(function) if target.warps else function


Pass = Callable[[Function], Function]


def _then(clean_up: Pass, change: Pass, function: Function) -> Function:
    changed = change(function)
    return function if changed is function else clean_up(changed)
