"""Where a step's vectors wait between one kernel or product and the next."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from refluent.compiler.sizes import ceil_div, round_up
from refluent.recurrent.program import Product, StepProgram, Vector
from refluent.recurrent.schedules.stages import Stage, read_sources, split_into_stages

# Matrix libraries keep their fast kernels for sizes and addresses that are multiples of this.
ALIGNMENT = 16

_MOST_SPLITS = 8
_LEAST_PIECE = 128
_TILE = 64  # The outputs that a library's block takes, where rows are few.


@dataclass(frozen=True)
class BufferSlot:
    """Columns of the `(B, width)` buffer of `dtype`: runs of `run` features, `pitch` apart.

    A feature is the sum of the columns that lie `addends` from there.
    """

    dtype: torch.dtype
    offset: int
    run: int
    pitch: int
    addends: tuple[int, ...]


@dataclass(frozen=True)
class ProductSide:
    """One side of a product, in a buffer: for each block, `splits` pieces of `piece` columns.

    The operands' pieces follow on from each other, and the results' are to be summed.
    """

    dtype: torch.dtype
    offset: int
    blocks: int
    splits: int
    piece: int

    @property
    def pitch(self) -> int:
        return self.splits * self.piece

    def places(self, vectors: Iterable[Vector]) -> list[tuple[Vector, BufferSlot]]:
        places, offset, addends = [], self.offset, tuple(range(0, self.pitch, self.piece))
        for vector in vectors:
            run = vector.width // self.blocks
            places.append((vector, BufferSlot(self.dtype, offset, run, self.pitch, addends)))
            offset += run
        return places

    def view(self, buffer: torch.Tensor) -> torch.Tensor:
        """Its `(blocks * splits, B, piece)` part of `buffer`."""
        columns = buffer.narrow(1, self.offset, self.blocks * self.pitch)
        return columns.unflatten(1, (-1, self.piece)).transpose(0, 1)


class StepwiseLayout:
    """A program's stages, and the columns of one `(B, width)` buffer of each dtype that they share.

    `factor_dtype` gives the dtype that a product is taken in, from its weight's.

    Attributes:
        widths: The width of each buffer.
        operands, results: The two sides of each product.
        homes: The place of each vector that a later kernel loads, unless it is simply read again.
    """

    def __init__(
        self,
        program: StepProgram,
        factor_dtype: Callable[[torch.dtype], torch.dtype],
        processors: int,
    ) -> None:
        self.program = program
        self.sources = read_sources(program)
        self.stages = split_into_stages(program)
        if len(self.stages) == 1:
            self.stages.append(Stage())
        self.widths: dict[torch.dtype, int] = defaultdict(int)
        self.operands: dict[Product, ProductSide] = {}
        self.results: dict[Product, ProductSide] = {}
        self.homes: dict[Vector, BufferSlot] = {}

        for product in (product for stage in self.stages for product in stage.products):
            dtype = factor_dtype(program.tensors[product.weight].dtype)
            inputs, outputs = (
                sum(vector.width for vector in side) // product.blocks
                for side in (product.operands, product.results)
            )
            pieces = product.blocks, _splits(inputs, outputs, dtype, processors)
            self.operands[product] = self._reserve(dtype, ceil_div(inputs, pieces[1]), *pieces)
            self.results[product] = self._reserve(program.dtype, outputs, *pieces)
            self.homes.update(self.results[product].places(product.results))
        for index in range(1, len(self.stages)):
            for vector in self.inputs(index):
                if vector not in self.homes and vector not in self.sources:
                    self.homes.update(self._reserve(program.dtype, vector.width).places([vector]))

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
            operands.blocks * operands.pitch * self.results[product].piece * operands.dtype.itemsize
            for product, operands in self.operands.items()
        )
        return weights + batch * sum(width * dtype.itemsize for dtype, width in self.widths.items())

    def _reserve(
        self, dtype: torch.dtype, size: int, blocks: int = 1, splits: int = 1
    ) -> ProductSide:
        matrix = ProductSide(dtype, self.widths[dtype], blocks, splits, round_up(size, ALIGNMENT))
        self.widths[dtype] += blocks * matrix.pitch
        return matrix


def _splits(inputs: int, outputs: int, dtype: torch.dtype, processors: int) -> int:
    """Into how many pieces a product's sum is cut, for the next kernel to add up.

    A backward pass has few outputs with long sums, which would leave most of a GPU idle. The
    libraries can cut them too, but spend another launch on the adding. A few tiles more than there
    are processors would take twice as long.
    """
    wanted = min(inputs * dtype.itemsize // (2 * outputs), inputs // _LEAST_PIECE, _MOST_SPLITS)
    fitting = processors // ceil_div(outputs, _TILE)
    return max(1, fitting if 0.75 * wanted <= fitting < wanted else wanted)
