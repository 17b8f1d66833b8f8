"""Puts one generated kernel through every comparison."""

import linecache
import math
from contextlib import contextmanager, nullcontext, suppress
from unittest import mock

import numpy as np
import pytest
import torch
from support.gpu_passes import lower_as_for_a_gpu
from support.kernels import FEW_CHECKPOINTS, leaving_residuals
from support.random_kernels.duals import Conditioning, Dual, dual
from support.random_kernels.reference import run_as_python
from support.random_kernels.variations import INPUTS

from refluent import simt
from refluent.compiler import pipeline
from refluent.compiler.analysis import products
from refluent.compiler.derivatives import overwriting
from refluent.compiler.dtypes import I64
from refluent.compiler.errors import DerivativeError, RaceError
from refluent.compiler.interpreter import races
from refluent.compiler.passes import (
    outer_products,
    sinking,
    software_pipeline,
    staging,
    stencil_sums,
    stretches,
    versioning,
)
from refluent.simt import differentiation, executable, privatisation, taping

_OF_VALUES = ("interpreter", "values")
_OF_DERIVATIVES = ("forward mode", "reverse mode")
_BY_DIFFERENCES = ("finite differences", "second derivatives")

_STEP = 1e-6
_LEAST_MARGIN = 1e-5
_MOST_STEEPNESS = 2000
_DRAWS = 6
_FEW_CONTEND = {
    "_CONTENDING": 1,
    "_CONTENDING_PER_ELEMENT": 0,
    "_FEWEST_COPIES": 2,
    "_BLOCKS_PER_COPY": 1,
}
_SMALL_TILES = {"FEWEST_THREADS": 1, "FEWEST_TRIPS": 2, "SHORTEST_TILE": 2}
_TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5}


class Inconclusive(Exception):
    """With all the data tried, the kernel came so near a jump that rounding could decide it."""


class Disagreement(AssertionError):
    """`stage` names the comparison that failed, or that raised the error which caused this."""

    def __init__(self, stage, error):
        super().__init__(f"{stage}: {type(error).__name__}: {error}")
        self.stage = stage


def check(program, device, seed, only=None):
    """Raises `Disagreement` unless these all agree.

    - Values: the source run as Python, the interpreter, and compiled code.
    - Tangents: dual numbers in Python, forward mode, and in float64 central differences.
    - Gradients: reverse mode, against each of the tangents.
    - For one seed in seven, in float64: double backward, and differences of gradients.

    Where the interpreter finds a race that was meant, the gradient must be refused or agree with
    differences. Where written arguments overlap in part, it must be refused. Gives the outcome.

    With an odd seed, the CPU also gets the rewrites that are meant for GPUs. With two seeds
    in three, even short loops are cut into tiles. With four in five, even two blocks add to copies.
    With two in three, every loop keeps checkpoints, and has too few slots for them all. With half,
    launches leave residuals, and loops that write try plain products and meet a NaN on the way.
    With a third, no stencil becomes a gather. With half, outer products use groups of four lanes.
    With half, all loads of shared memory sink. With three in seven, short stretches are versioned.
    `only` names the one stage to run after the interpreter's.
    """
    as_gpu = seed % 2 and torch.device(device).type == "cpu"
    lower = lower_as_for_a_gpu if as_gpu else pipeline.lower
    with (
        mock.patch.object(executable, "lower", lower),
        mock.patch.object(
            privatisation,
            "takes_copies",
            lambda target: as_gpu or target.capabilities.contended_atomics,
        ),
        mock.patch.multiple(privatisation, **_FEW_CONTEND) if seed % 5 else nullcontext(),
        mock.patch.object(differentiation, "FEWEST_SCREENED", 1) if seed % 4 > 1 else nullcontext(),
        mock.patch("torch.empty", _rubbish(torch.empty)),
        mock.patch("torch.empty_like", _rubbish(torch.empty_like)),
        mock.patch("torch.Tensor.new_empty", _rubbish(torch.Tensor.new_empty)),
        mock.patch.multiple(staging, **_SMALL_TILES) if seed % 3 else nullcontext(),
        mock.patch.object(software_pipeline, "SMALLEST_BODY", 1 if seed % 5 < 2 else 48),
        mock.patch.multiple(taping, **FEW_CHECKPOINTS) if seed // 2 % 3 else nullcontext(),
        mock.patch.object(outer_products, "LARGEST_GROUP", 4) if seed // 2 % 2 else nullcontext(),
        mock.patch.object(sinking, "MOST_HELD", 1) if seed // 4 % 2 else nullcontext(),
        mock.patch.object(stretches, "FEWEST_PRODUCTS", -1000) if seed % 7 < 3 else nullcontext(),
        _without_gathers() if seed % 3 == 1 else nullcontext(),
        leaving_residuals() if seed // 6 % 2 else nullcontext(),
        _meeting_nans() if seed // 12 % 2 else nullcontext(),
    ):
        stages = (
            *_OF_VALUES,
            *_OF_DERIVATIVES,
            *_BY_DIFFERENCES[: 1 if seed % 7 else 2],
            "overlap",
        )
        return _check_with_some_data(program, device, {"interpreter", only} if only else stages)


@contextmanager
def _meeting_nans():
    """Some threads' writes get a NaN in some iterations, as if from a product of 0 and infinity."""
    tested, by_factor = versioning._Lean.tested, versioning._Lean.tested_by_factor

    def spoilt(lean, write, value):
        if not value.type.is_float:
            return value
        step = lean.term(lean.new(lean.original.blocks[0].params[0])).cast(I64)
        is_hit = ((step + lean.thread_in_block() + write.position.line) % 5).eq(0)
        return is_hit.select(math.nan, value).value

    with (
        mock.patch.multiple(
            versioning._Lean,
            tested=lambda b, op, *xs: tested(b, op, *xs[:-1], spoilt(b, op, xs[-1])),
            tested_by_factor=lambda b, op, x, y: by_factor(b, op, spoilt(b, op, x), y),
        ),
        mock.patch.multiple(products, FEWEST_PRODUCTS=-1000, FEWEST_SHARING=1),
    ):
        yield


@contextmanager
def _without_gathers():
    with (
        mock.patch.object(overwriting, "_MOST_WORK", 0),
        mock.patch.object(stencil_sums, "FEWEST_ADDS", 1),
    ):
        yield


def _rubbish(empty):
    """Stands for `empty`, so that a read of what was never set goes wrong every time."""
    return lambda *arguments, **options: empty(*arguments, **options).fill_(99)


def _as_gradients_see_them(history, access, changed, rivals=races._rivals):
    """The interpreter lets a thread read a value that it and others store. Gradients do not."""
    stores = [*history.stores.values()] if access.op.name == "load" else []
    return rivals(history, access, changed) + stores


def _check_with_some_data(program, device, stages):
    for draw in range(_DRAWS):
        trial = _Trial(program, device, torch.Generator().manual_seed(draw))
        if program.may_race and draw == 0 and trial.races():
            return trial.check_race()
        try:
            trial.run_as_python()
        except ZeroDivisionError:
            continue  # The data hit a pole.
        except ValueError:
            if not program.may_race:  # The mistake may have parted a root or a log from its guard.
                raise
        except IndexError:
            # Shrinking can give an unchecked kernel a bad index, which would corrupt memory.
            if Conditioning.margin > _LEAST_MARGIN and "boundscheck=False" not in program.source:
                trial.check_bad_index()
                return "agreed"
        else:
            if Conditioning.margin > _LEAST_MARGIN and Conditioning.steepness < _MOST_STEEPNESS:
                if program.may_race and draw > 0 and trial.races():
                    return trial.check_race()
                trial.check(stages)
                return "agreed"
    raise Inconclusive


@contextmanager
def _stage(name):
    try:
        yield
        simt.synchronize()
    except Exception as error:
        raise Disagreement(name, error) from error


def _define(source):
    file = f"<random kernel {hash(source):x}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    names = {"simt": simt, "math": math, "np": np, "__name__": "random_kernel"}
    exec(compile(source, file, "exec"), names)
    return names["kernel"]


def _in_order(tensors, keys):
    """Undoes the order in which threads took their slots."""
    if keys is None:
        return tensors
    order = keys.argsort(stable=True)
    return {name: x[order] if name in ("slots", "keys") else x for name, x in tensors.items()}


def _dot(a, b):
    """The inner product, and the size of its terms."""
    terms = torch.cat([(a[name] * b[name]).flatten() for name in a.keys() & b.keys()])
    return terms.sum(), terms.detach().abs().mean().item() * math.sqrt(len(terms))


class _Trial:
    """A kernel with one draw of data. Tensors go by name, and are float64 on the CPU outside it."""

    def __init__(self, program, device, generator):
        self.program, self.device = program, device
        floats = [x for x in program.arguments if x.is_float]
        self.inputs = {x.name: x.draw(generator) for x in program.arguments}
        self.rounding = {x.name: x.draw(generator) for x in floats}
        self.direction = {x.name: self.rounding[x.name] * x.active for x in floats}
        self.cotangents = {x.name: x.draw(generator) for x in floats}
        self.active = [x.name for x in floats if x.active]

    def with_duals(self, direction):
        arrays = {name: x.numpy().astype(object) for name, x in self.inputs.items()}
        for name, tangent in direction.items():
            arrays[name][...] = np.frompyfunc(Dual, 2, 1)(arrays[name], tangent.numpy())
        run_as_python(self.program, arrays)
        return arrays

    def run_as_python(self):
        Conditioning.reset()
        if len(self.active) < len(self.direction):
            self.with_duals(self.rounding)  # Errors grow in the inactive arrays too.
        arrays = self.with_duals(self.direction)

        def tensor(name, part):
            numbers = [part(x) for x in arrays[name].flat]
            return torch.tensor(numbers, dtype=torch.float64).view(arrays[name].shape)

        values = {name: tensor(name, lambda x: getattr(x, "value", x)) for name in arrays}
        tangents = {name: tensor(name, lambda x: dual(x).tangent) for name in self.direction}
        self.values = _in_order(values, values.get("keys"))
        self.tangents = _in_order(tangents, values.get("keys"))

    def placed(self, tensors):
        return {
            x.name: x.laid_out(
                tensors[x.name].to(
                    self.device, (x.half or self.program.dtype) if x.is_float else None
                )
            )
            for x in self.program.arguments
            if x.name in tensors
        }

    def collected(self, tensors, keys):
        return {name: x.to("cpu", torch.float64) for name, x in _in_order(tensors, keys).items()}

    def moved(self, distance):
        return self.inputs | {k: self.inputs[k] + distance * v for k, v in self.direction.items()}

    def run(self, kernel, inputs):
        tensors = self.placed(inputs)
        self.program.launch.of(kernel)(*self.program.passed(tensors))
        return self.collected(tensors, tensors.get("keys"))

    def run_for_gradients(self, inputs):
        """Such a launch reads zeros from memory that no thread has set."""
        leaves = {name: inputs[name].clone().requires_grad_() for name in self.active}
        return {name: x.detach() for name, x in self.run(self.kernel, inputs | leaves).items()}

    def gradients(self, inputs, create_graph=False):
        """Also gives the leaves that they are the gradients of."""
        leaves = {name: inputs[name].clone().requires_grad_() for name in self.active}
        loss, _ = _dot(self.run(self.kernel, inputs | leaves), self.cotangents)
        return self.differentiate(loss, leaves, create_graph), leaves

    def differentiate(self, loss, leaves, create_graph=False):
        loss = loss + 0 * sum(x.sum() for x in leaves.values())
        found = torch.autograd.grad(loss, list(leaves.values()), create_graph=create_graph)
        return dict(zip(leaves, found, strict=True))

    def differences(self, function, step=_STEP):
        after, before = function(self.moved(step)), function(self.moved(-step))
        return {name: (after[name] - before[name]) / (2 * step) for name in after}

    def check_bad_index(self):
        with _stage("bad index"):
            try:
                self.run(_define(self.program.source), self.inputs)
                simt.synchronize()
            except IndexError:
                return
            raise AssertionError("Python raises IndexError, and the kernel does not")

    def races(self):
        try:
            with mock.patch.object(races, "_rivals", _as_gradients_see_them):
                self.run(simt.jit(_define(self.program.source).py_func, debug=True), self.inputs)
        except RaceError as error:
            if "Data race" not in str(error) and "Unset" not in str(error):
                raise Inconclusive from error  # The mistake has broken a barrier.
            return True
        except (IndexError, ZeroDivisionError) as error:
            raise Inconclusive from error
        return False

    def check_race(self):
        self.kernel = _define(self.program.source.replace("boundscheck=False", ""))
        if not self.active:
            raise Inconclusive
        with suppress(ZeroDivisionError, ValueError, TypeError):  # What a race does to Python.
            try:
                self.run_as_python()
            except IndexError as error:  # It has a bad index too, after the race.
                raise Inconclusive from error
        with _stage("race"):
            try:
                gradients, _ = self.gradients(self.inputs)
                simt.synchronize()
            except DerivativeError as error:
                assert "data race" in str(error), error
                return "agreed, race refused"
            differences = self.differences(self.run_for_gradients)
            again = self.differences(self.run_for_gradients, 2 * _STEP)
            # A race there may end another way each time. Unlike a slope, that varies with the step.
            for name in self.inactive_outputs():
                differences[name] *= torch.isclose(differences[name], again[name], rtol=0.01)
            # The mistake may have parted a root or a log from its guard. Such outputs are left out.
            if not all(x.isfinite().all() for x in differences.values()):
                for name, cotangent in self.cotangents.items():
                    cotangent *= differences[name].isfinite()
                    differences[name].nan_to_num_(0, 0, 0)
                gradients, _ = self.gradients(self.inputs)
            actual, _ = _dot(gradients, self.direction)
            expected, size = _dot(self.cotangents, differences)
            torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5 * (1 + size))
        return "agreed, race harmless"

    def inactive_outputs(self):
        """Those that have no tangent in Python, if that ran to the end."""
        return [name for name, x in getattr(self, "tangents", {}).items() if not x.any()]

    def check(self, stages):
        """Each stage puts its results in the place of Python's, for later ones to compare with."""
        self.kernel = _define(self.program.source)
        steepness = max(1, Conditioning.steepness)
        self.exact, self.rough = _TOLERANCE[self.program.dtype] * steepness, 1e-7 * steepness**2
        outputs = [x.half for x in self.program.arguments if x.half and x.name not in INPUTS]
        # A value that lies near a boundary may round either way.
        self.rounded = 4 * torch.finfo(outputs[0]).eps * steepness if outputs else 0
        applicable = _OF_VALUES
        if self.active and self.program.parts:
            applicable += ("overlap",)
        elif self.active:
            applicable += _OF_DERIVATIVES + _BY_DIFFERENCES * (self.program.dtype is torch.float64)
        for name in applicable:
            if name in stages:
                with _stage(name):
                    getattr(self, f"check_{name.replace(' ', '_')}")()

    def check_interpreter(self):
        interpreted = self.run(simt.jit(self.kernel.py_func, debug=True), self.inputs)
        self.compare_values(interpreted)
        self.values = interpreted

    def check_values(self):
        self.compare_values(self.run(self.kernel, self.inputs))

    def compare_values(self, actual):
        """Even with half-precision outputs, most elements must agree closely."""
        _compare(actual, self.values, self.exact + self.rounded)
        for x in self.program.arguments if self.rounded else ():
            expected = self.values[x.name].to(x.half).double()
            is_off = ~torch.isclose(actual[x.name], expected, self.exact, self.exact)
            assert is_off.sum() <= 2 + is_off.numel() // 4, x.name

    def check_overlap(self):
        with pytest.raises(DerivativeError, match="partly overlaps"):
            self.gradients(self.inputs)

    def check_forward_mode(self):
        tensors, shadows = self.placed(self.inputs), self.placed(self.direction)
        pairs = tensors | {k: simt.Duplicated(tensors[k], x) for k, x in shadows.items()}
        self.program.launch.of(self.kernel.jvp)(*self.program.passed(pairs))
        forward = self.collected(shadows, tensors.get("keys"))
        _compare(forward, self.tangents, self.exact * 10 + self.rounded)
        self.tangents = forward

    def check_reverse_mode(self):
        rounding = max(torch.finfo(x.half).eps if x.half else 0 for x in self.program.arguments)
        self.compare_values(self.run_for_gradients(self.inputs))
        self.compare_products(self.tangents, max(self.exact * 10, 4 * rounding, self.rounded))

    def check_finite_differences(self):
        differences = self.differences(lambda inputs: self.run(self.kernel, inputs))
        _compare(self.tangents, differences, self.rough)
        self.compare_products(differences, self.rough)

    def check_second_derivatives(self):
        """The derivative of `gradient · direction` in a cotangent is that output's tangent."""
        expected = self.differences(lambda inputs: self.gradients(inputs)[0])
        seeds = {f"cotangent of {k}": x.requires_grad_() for k, x in self.cotangents.items()}
        expected |= {f"cotangent of {name}": x for name, x in self.tangents.items()}
        gradients, leaves = self.gradients(self.inputs, create_graph=True)
        products = self.differentiate(_dot(gradients, self.direction)[0], leaves | seeds)
        _compare(products, expected, self.rough * 10)

    def compare_products(self, tangents, tolerance):
        """`gradient · direction` is `cotangent · tangent`."""
        actual, own_size = _dot(self.gradients(self.inputs)[0], self.direction)
        expected, size = _dot(self.cotangents, tangents)
        size += own_size * any(x.half for x in self.program.arguments)  # Gradients are rounded.
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * (1 + size))


def _compare(actual, expected, tolerance):
    expected = {name: expected[name] for name in actual}
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
