"""Which of a convolution's arrays Hopper's kernel uses where they are, and which by way of a copy."""

from collections.abc import Mapping
from dataclasses import replace

from ckbuilder.elements import Element
from ckbuilder.families.base import Decline
from ckbuilder.families.sm90.convolution import MAX_PHASES, Access, Activation
from ckbuilder.families.sm90.maps import attempt
from ckbuilder.families.sm90.packing import Packing
from ckbuilder.index.tensors import Operand
from ckbuilder.index.views import VECTOR_BYTES
from ckbuilder.index.work import Convolution

PLANE_STEP = 64
"""Pixels in a step of backward weight."""


def place(work: Convolution, element: Element) -> Access:
    """For wgmma to multiply operands of this element. Raises `Decline` if not even copies will do."""
    window, access, unit = work.window, Access(work), VECTOR_BYTES // element.bytes
    if window.groups > 1 and (window.c % unit or window.k % unit):
        raise Decline(f"TMA takes a group's channels in multiples of {unit}; got {window.c} and {window.k}")

    def is_ready(operand: Operand) -> bool:
        return operand.op is None and operand.tensor.element is element

    if _interleaves_phases(access):
        access = _copy_activation(access, access.fixed, work.image.tensor.element, is_result=True)
    for activation in access.inputs:
        if not (is_ready(activation.operand) and _is_reachable(access, activation)):
            access = _copy_activation(access, activation, element, is_result=False)
    if not access.is_planar:
        _ = access.windows  # It declines a window that is past im2col's limits.
    if len(access.inputs) == 1 and (not is_ready(work.weight) or attempt(access.weight) is None):
        rows, cols = ("gc", "k") if access.turns_weight else ("gk", "c")
        access = _copy(access, "weight", rows + access.letters("filter"), cols, element, {}, is_result=False)
    return access


def _interleaves_phases(access: Access) -> bool:
    """Whether a phase would write every so many elements of a row, which costs more than a second pass."""
    strides, last = access.work.image.tensor.strides, access.axes[-1]
    return access.is_backward_data and last.stride > 1 and strides[last.image] == 1 and strides["c"] != 1


def _is_reachable(access: Access, activation: Activation) -> bool:
    is_sliding = activation.role == access.sliding.role
    if attempt(lambda: access.pixels(activation) if is_sliding else access.flat(activation)):
        return True
    if not access.is_channels_first(activation):
        return False
    if access.is_plain:  # The other activation is then walked plane by plane too, unless it may yet be copied.
        other = access.fixed if is_sliding else access.sliding
        return access.is_dense(other, other.spatial) or (is_sliding and len(access.inputs) == 2)
    # im2col runs on into the next image, so planes must be whole steps. Few filters do better with patches.
    return not is_sliding and access.plane % PLANE_STEP == 0 and access.work.window.k >= 128


def _copy_activation(access: Access, activation: Activation, element: Element, is_result: bool) -> Access:
    """The copy of an image that a one-tap filter strides over has only the pixels that it meets. A result's formula
    may make something of the others."""
    (role, operand, channel, spatial), window = activation, access.work.window
    is_thinned = role == "image" and window.is_pointwise and not (is_result and operand.op)
    is_thinned &= all(axis.stride <= MAX_PHASES for axis in window.axes)
    steps = {axis.image: axis.stride for axis in window.axes} if is_thinned else {}
    access = _copy(access, role, f"n{spatial}", f"g{channel}", element, steps, is_result)
    if is_thinned:
        axes = tuple(replace(axis, size=axis.output_size, stride=1) for axis in window.axes)
        return replace(access, work=replace(access.work, window=replace(window, axes=axes)))
    return access


def _copy(
    access: Access, role: str, rows: str, cols: str, element: Element, steps: Mapping[str, int], is_result: bool
) -> Access:
    """An operand's formula is applied as it is copied, and a result's before."""
    work, packings = access.work, access.packings
    operand, start = getattr(work, role), packings[-1].end if packings else 0
    array = Operand(operand.tensor) if is_result else operand
    packing = Packing(array, is_result, rows, cols, access.extents, steps, element, work.signature, start)
    copy = Operand(packing.tensor, operand.op if is_result else None)
    return Access(replace(work, **{role: copy}), (*packings, packing))  # type: ignore[arg-type]
