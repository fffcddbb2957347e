"""Backward data of a patch embedding, whose windows do not overlap: one GEMM with a column for each of a patch's
elements, where a product for each phase of the stride would have only the few channels."""

from ckbuilder.families.parts.tiled import TiledFamily
from ckbuilder.index.products import Product
from ckbuilder.index.values import ceil_div
from ckbuilder.index.views import Dim, Side, View, along
from ckbuilder.index.work import Convolution, Groups, Work
from ckbuilder.problem import Direction, Implementation


class PatchEmbedding(TiledFamily):
    name = "ConvBwdDataPatches_Xdl_CShuffle"
    uses_matrix_cores = True

    def serves(self, work: Work) -> bool:
        if not isinstance(work, Convolution) or work.problem.direction is not Direction.BACKWARD_DATA:
            return False
        window = work.window
        is_tiled = all(axis.taps == axis.stride and axis.dilation == 1 for axis in window.axes)
        return is_tiled and window.groups == 1 and window.c < 32 and any(axis.taps > 1 for axis in window.axes)

    def product(self, work: Convolution | Groups, how: Implementation) -> Product:
        assert isinstance(work, Convolution)
        super().product(work, how)  # It declines what no convolution can be asked for.
        window, k = work.window, along("k", work.window.k)
        # Patches cover the whole image. Those that the output lacks read zeros.
        covering = (Dim(ceil_div(a.size + a.before, a.stride), {a.output: 1, a.image: a.stride}) for a in window.axes)
        rows = along("n", window.batch) + Side(tuple(covering))
        taps, c = Side(tuple(Dim(a.taps, {a.filter: 1, a.image: 1}) for a in window.axes)), along("c", window.c)
        cols = c + taps if work.problem.layout.channels_first else taps + c
        origin, bounds = {a.image: -a.before for a in window.axes}, {a.image: a.size for a in window.axes}
        dy = View(work.output, rows, k, {}, {a.output: a.places for a in window.axes})
        return Product(dy, View(work.weight, cols, k), View(work.image, rows, cols, origin, bounds), 1, window.k)


FAMILY = PatchEmbedding()
