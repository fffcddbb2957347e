"""Backward data as a GEMM and an overlap-add, which is how an inverse STFT is computed. It is for one group."""

from dataclasses import replace

from ckbuilder.index.products import Product, output_pixels
from ckbuilder.index.resampling import Staged, reserve
from ckbuilder.index.sums import column_to_image
from ckbuilder.index.tensors import Operand
from ckbuilder.index.views import Dim, Side, View, along
from ckbuilder.index.work import Convolution


def _window_elements(work: Convolution) -> Side:
    """They are in the image's order, so that the sum reads and writes both in vectors."""
    taps, c = Side(tuple(Dim(axis.taps, {axis.filter: 1}) for axis in work.window.axes)), along("c", work.window.c)
    return c + taps if work.problem.layout.channels_first else taps + c


def overlap_add(work: Convolution) -> Staged:
    """The work with each output pixel's window, unrounded, in place of the image. Column to image adds those up."""
    elements = output_pixels(work) + _window_elements(work)
    inner, scratch = reserve(work, work.output.tensor.element.accumulator, elements)
    job = column_to_image(work.window, Operand(scratch), work.image)
    return Staged(replace(inner, image=Operand(scratch)), after=(("DeviceColumnToImage", job),))


def windows_product(work: Convolution) -> Product:
    """For the work that `overlap_add` has staged."""
    rows, cols, k = output_pixels(work), _window_elements(work), along("k", work.window.k)
    return Product(
        View(work.output, rows, k), View(work.weight, cols, k), View(work.image, rows, cols), 1, work.window.k
    )
