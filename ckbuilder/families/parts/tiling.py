"""One configuration of `kernel_src/tiled_gemm.hpp` for one product: what follows from it, and its limits."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ckbuilder.codegen.views import column_run
from ckbuilder.families.parts.estimates import SIMDS, resident_blocks
from ckbuilder.index.products import Product
from ckbuilder.index.values import ceil_div
from ckbuilder.index.views import View
from ckbuilder.targets import MatrixInstruction, Target

MOST_REGISTERS = 255


class Pipeline(NamedTuple):
    """Settings of the one main loop."""

    prefetch: int
    """Steps whose global loads are in flight in registers."""
    buffers: int
    overlapped: bool = False
    """Whether every access is scheduled among the matrix instructions."""


# CK's five, and NVIDIA's asynchronous copies through several buffers.
PIPELINES = {
    "v1": Pipeline(1, 1),
    "v2": Pipeline(3, 1),
    "v3": Pipeline(1, 1, overlapped=True),
    "v4": Pipeline(2, 2, overlapped=True),
    "v5": Pipeline(2, 1, overlapped=True),
    "async2": Pipeline(1, 2),
    "async3": Pipeline(1, 3),
    "async4": Pipeline(1, 4),
}


class Loader(NamedTuple):
    """How one operand's tile travels; `kernel_src/loader.hpp` derives the same figures."""

    turned: bool
    is_async: bool
    loads: int
    """By each thread in each step."""
    staged: int
    """Registers that hold one step's loads."""
    addressing: int
    """Registers that hold places."""
    instructions: int
    """Issued by each thread in each step."""


@dataclass(frozen=True)
class Tiling:
    product: Product
    """Oriented; so are the tile's sides."""
    target: Target
    instructions: tuple[MatrixInstruction, ...]
    """The matrix instructions to choose from; none means dot products."""
    dot: str | None
    """The packed dot product that serves without matrix cores, if there is one for the type."""
    tile_m: int
    tile_n: int
    tile_k: int
    pipeline: str
    interwave: bool = False

    @cached_property
    def size(self) -> int:
        return self.product.a.tensor.element.bytes

    @cached_property
    def loop(self) -> Pipeline:
        """Dot products have no matrix instructions to hide accesses behind, so their v4 is plain double buffering."""
        if self.pipeline == "v4" and not self.instructions:
            return Pipeline(1, 2)
        return PIPELINES[self.pipeline]

    @cached_property
    def waves(self) -> tuple[int, int]:
        """Along M and N. A block has a wave for each SIMD if it can, and more if its sums need the registers."""
        target = self.target
        # On AMD, 128 sums leave room for the rest only in CDNA2's registers and later, and only with a short step.
        roomy = not target.is_amd or (target.registers == 512 and self.tile_k * self.size <= 64)
        sums = 128 if self.instructions and roomy else 64
        # Dot products read the least when a lane's own sums are square; a wave of 32 has 4 x 8 lanes.
        bias = 2 if target.is_amd and target.wave == 32 and not self.instructions else 1
        waves_m = waves_n = 1
        while True:
            rows, cols = self.tile_m // waves_m, self.tile_n // waves_n
            if max(rows, cols) <= 16 or (waves_m * waves_n >= SIMDS and rows * cols <= sums * target.wave):
                return waves_m, waves_n
            waves_m, waves_n = (waves_m * 2, waves_n) if rows * bias >= cols and rows > 16 else (waves_m, waves_n * 2)

    @cached_property
    def wave_tile(self) -> tuple[int, int]:
        return self.tile_m // self.waves[0], self.tile_n // self.waves[1]

    @cached_property
    def threads(self) -> int:
        return self.waves[0] * self.waves[1] * self.target.wave

    def _fragment_bytes(self, instruction: MatrixInstruction | None) -> int:
        """Bytes of K that a wave's fragments span."""
        if instruction is None:
            return 16
        if instruction.lanes == "Rdna3":
            return 16 * self.size
        return 16 * self.target.wave // instruction.size

    @cached_property
    def instruction(self) -> MatrixInstruction | None:
        """16 rows suit 16-bit types best; otherwise the larger instruction saves issue slots."""
        small = [each for each in self.instructions if each.size <= min(self.wave_tile)]
        fitting = [each for each in small if self._fragment_bytes(each) <= self.tile_k * self.size] or small
        if self.loop.overlapped:  # It needs two fragments in a step.
            fitting = [each for each in fitting if self._fragment_bytes(each) < self.tile_k * self.size] or fitting
        return (min if self.size == 2 else max)(fitting, key=lambda each: each.size, default=None)

    @cached_property
    def op_shape(self) -> tuple[int, int]:
        return (self.instruction.size, self.instruction.size) if self.instruction else (self.target.wave // 8, 8)

    def _loader(self, view: View, rows: int) -> Loader:
        piece_bytes, has_ldmatrix = view.width * self.size, self.instruction and self.instruction.lanes == "MmaSync"
        turned = view.along_rows and not (has_ldmatrix and self.size == 2 and piece_bytes >= 4)
        is_async = self.pipeline.startswith("async") and piece_bytes >= 4 and not turned and not view.operand.formula
        pieces = (max(view.width, rows // self.threads) if turned else 16 // self.size) // view.width
        lines = max(rows * self.tile_k // (pieces * view.width * self.threads), 1)
        fixed, moving = (pieces, lines) if view.along_rows else (lines, pieces)
        place = len(view.guards) + len(view.operand.tensors) * (1 if view.tensor.span <= 2**32 else 2)
        decoding = 0 if column_run(view) % self.tile_k == 0 else 6 * (len(view.col_walks) - 1)
        if turned:
            moving //= min(max(column_run(view), 1), lines)
        packing = 0 if is_async else lines * pieces * view.width * (turned or piece_bytes < 4) // 2
        loads = lines * pieces
        instructions = loads * (4 + 2 * len(view.guards)) + moving * decoding + packing
        return Loader(
            turned, is_async, loads, 0 if is_async else loads * ceil_div(piece_bytes, 4), fixed * place, instructions
        )

    @cached_property
    def loaders(self) -> tuple[Loader, Loader]:
        return self._loader(self.product.a, self.tile_m), self._loader(self.product.b, self.tile_n)

    @cached_property
    def shuffle_padding(self) -> int:
        """Words added to a row of sums, so that the rows that one store touches lie in different banks."""
        if self.instruction and self.instruction.lanes == "Cdna":
            return 4 if self.instruction.size == 16 else 0  # The 32 lanes of one cycle then share a row.
        return 8

    def _shuffle_bytes(self, rows: int) -> int:
        return self.threads // self.target.wave * rows * (self.wave_tile[1] + self.shuffle_padding) * 4

    @cached_property
    def _loop_bytes(self) -> int:
        return self.loop.buffers * (self.tile_m + self.tile_n) * self.tile_k * self.size

    @cached_property
    def shuffle_height(self) -> int:
        """Rows of a wave's sums in one pass: as many as the main loop's memory has room for."""
        rows = self.wave_tile[0]
        while rows > 16 and self._shuffle_bytes(rows) > self._loop_bytes:
            rows //= 2
        return rows

    @property
    def shuffle_rows(self) -> int:
        """Rows of the instructions that one pass takes sums from."""
        return max(self.shuffle_height, self.op_shape[0])

    @cached_property
    def shared_bytes(self) -> int:
        return max(self._loop_bytes, self._shuffle_bytes(self.shuffle_height))

    @cached_property
    def registers(self) -> int:
        """An estimate, for each thread."""
        pipeline, (rows, cols) = self.loop, self.wave_tile
        fragment = 8 if self.instruction and self.instruction.lanes == "Rdna3" and self.size == 2 else 4
        fragments = (rows // self.op_shape[0] + cols // self.op_shape[1]) * fragment
        if pipeline.overlapped:
            fragments *= self.tile_k * self.size // self._fragment_bytes(self.instruction)
        if self.instruction and self.instruction.converts_to:  # The converted operands are held beside the fragments.
            fragments += (rows // self.op_shape[0] + cols // self.op_shape[1]) * 2
        loading = sum(loader.staged * pipeline.prefetch + loader.addressing for loader in self.loaders)
        if self.target.is_amd:
            # Turning a tile takes a second copy of it, and more places in LDS.
            loading += sum(min(loader.staged, 12) for loader in self.loaders if loader.turned)
            if pipeline.overlapped and self.instruction and self.instruction.lanes == "Rdna4":  # It turns all at once.
                loading += sum(loader.staged for loader in self.loaders if loader.turned)
            # Narrow loads are many, and their places and masks are worked out ahead: all of them in a deep pipeline.
            narrow = sum(loader.loads for loader in self.loaders if loader.loads == loader.staged)
            loading += 4 * narrow if pipeline.overlapped or pipeline.prefetch > 1 else 5 * max(narrow - 48, 0)
            loading += 16 * (fragment == 8)  # Operands of eight adjacent registers leave gaps.
        return rows * cols // self.target.wave + fragments + loading + (28 if self.target.is_amd else 36)

    @cached_property
    def resident(self) -> int:
        """Blocks that one unit holds at once."""
        return max(resident_blocks(self.target, self.threads, self.registers, self.shared_bytes), 1)

    @cached_property
    def least_resident(self) -> int:
        """The blocks that the compiler must leave registers for.

        AMD's aims for the most waves by itself, and spills to meet a demand. Two waves a SIMD keep CDNA's sums out of
        the accumulation registers, from which they would have to be copied.
        """
        target = self.target
        if target.is_amd:
            return max(target.registers // 256 * SIMDS * target.wave // self.threads, 1) if target.wave == 64 else 1
        return min(self.resident, max(target.registers * target.wave // self.threads // 32, 1))

    @cached_property
    def refusal(self) -> str | None:
        # What no other tile would mend comes first.
        if self.loop.overlapped and self.instruction is None:
            return f"pipeline {self.pipeline} hides accesses behind matrix instructions: take v1, v2 or v4 without them"
        if self.interwave and PIPELINES[self.pipeline].overlapped:
            return "interwave scheduling goes with pipelines v1 and v2"
        least_k = max(self._fragment_bytes(self.instruction), 32) // self.size
        if self.tile_k < least_k:
            return f"a tile's K must be at least {least_k} for this type on {self.target.name}; got {self.tile_k}"
        if self.threads > 1024 or self.shared_bytes > self.target.shared_bytes:
            return (
                f"it needs {self.threads} threads and {self.shared_bytes} bytes of shared memory, and a block of "
                f"{self.target.name} has at most 1024 and {self.target.shared_bytes}: take a smaller tile"
            )
        budget = min(MOST_REGISTERS, self.target.registers * SIMDS * self.target.wave // self.threads)
        if self.registers > budget:
            return f"it needs about {self.registers} registers a thread and would have {budget}: take a smaller tile"
        if self.tile_k * self.size > 16 * self.threads:
            return "the tile's K is too long"
        return None
