"""Where a step's vectors wait between one kernel or product and the next."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from refluent.recurrent.program import Product, StepProgram, Vector
from refluent.recurrent.schedules.stages import Stage, read_sources, split_into_stages

# Matrix libraries keep their fast kernels for sizes and addresses that are multiples of this.
ALIGNMENT = 16


@dataclass(frozen=True)
class Place:
    """Columns of the `(B, width)` buffer of `dtype`: runs of `run` features, `pitch` apart."""

    dtype: torch.dtype
    offset: int
    run: int
    pitch: int


@dataclass(frozen=True)
class Matrix:
    """One side of a product: `blocks` runs of columns in a buffer, each holding `size` of them."""

    dtype: torch.dtype
    offset: int
    blocks: int
    size: int

    @property
    def pitch(self) -> int:
        return _aligned(self.size)

    def places(self, vectors: Iterable[Vector]) -> list[tuple[Vector, Place]]:
        places, offset = [], self.offset
        for vector in vectors:
            run = vector.width // self.blocks
            places.append((vector, Place(self.dtype, offset, run, self.pitch)))
            offset += run
        return places

    def view(self, buffer: torch.Tensor) -> torch.Tensor:
        """Its `(blocks, B, pitch)` part of `buffer`."""
        columns = buffer.narrow(1, self.offset, self.blocks * self.pitch)
        return columns.unflatten(1, (self.blocks, self.pitch)).transpose(0, 1)


class Layout:
    """A program's stages, and the columns of one `(B, width)` buffer of each dtype that they share.

    `factor_dtype` gives the dtype that a product is taken in, from its weight's.

    Attributes:
        widths: The width of each buffer.
        operands, results: The two sides of each product.
        homes: The place of each vector that a later kernel loads, unless it is simply read again.
    """

    def __init__(
        self, program: StepProgram, factor_dtype: Callable[[torch.dtype], torch.dtype]
    ) -> None:
        self.program = program
        self.sources = read_sources(program)
        self.stages = split_into_stages(program)
        if len(self.stages) == 1:
            self.stages.append(Stage())
        self.widths: dict[torch.dtype, int] = defaultdict(int)
        self.operands: dict[Product, Matrix] = {}
        self.results: dict[Product, Matrix] = {}
        self.homes: dict[Vector, Place] = {}

        for product in (product for stage in self.stages for product in stage.products):
            dtype = factor_dtype(program.tensors[product.weight].dtype)
            self.operands[product] = self._reserve(dtype, product.operands, product.blocks)
            self.results[product] = self._reserve(program.dtype, product.results, product.blocks)
            self.homes.update(self.results[product].places(product.results))
        for index in range(1, len(self.stages)):
            for vector in self.inputs(index):
                if vector not in self.homes and vector not in self.sources:
                    self.homes.update(self._reserve(program.dtype, [vector]).places([vector]))

    def inputs(self, index: int) -> list[Vector]:
        """What a stage needs from outside. The last also hands the states on."""
        stage = self.stages[index]
        if index < len(self.stages) - 1:
            return stage.inputs
        handed_on = [state.next for state in self.program.states if state.next not in stage.results]
        return list(dict.fromkeys(stage.inputs + handed_on))

    def workspace_bytes(self, batch: int) -> int:
        """The size of the buffers, and of the weights padded to match them."""
        weights = sum(
            operands.blocks * operands.pitch * self.results[product].pitch * operands.dtype.itemsize
            for product, operands in self.operands.items()
        )
        return weights + batch * sum(width * dtype.itemsize for dtype, width in self.widths.items())

    def _reserve(self, dtype: torch.dtype, vectors: Iterable[Vector], blocks: int = 1) -> Matrix:
        size = sum(vector.width for vector in vectors) // blocks
        matrix = Matrix(dtype, self.widths[dtype], blocks, size)
        self.widths[dtype] += blocks * matrix.pitch
        return matrix


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
