"""Binds a convolution or a rearrangement."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from ckbuilder.binding.arguments import Arguments, Bound, Given, operand_names
from ckbuilder.binding.stand_ins import Role, stand_ins
from ckbuilder.binding.storage import Storage, check_element, first_out, image_storage, one_array, operand
from ckbuilder.elements import Element
from ckbuilder.errors import ArgumentError
from ckbuilder.index.dynamic import maximum, open_size
from ckbuilder.index.tensors import ElementwiseOp, Operand
from ckbuilder.index.values import ceil_div, derived, is_constant, round_up
from ckbuilder.index.work import ROLES, Axis, Convolution, Rearrangement, Window
from ckbuilder.problem import ColumnToImageDescriptor, Direction, ImageToColumnDescriptor, ProblemDescriptor
from ckbuilder.problem.expression import Call, Name
from ckbuilder.problem.models import padding_too_wide, uneven_statistics

Sliding: TypeAlias = ProblemDescriptor | ColumnToImageDescriptor | ImageToColumnDescriptor


@dataclass(frozen=True)
class _Geometry:
    problem: Sliding

    def letters(self, all_three: str) -> str:
        return all_three[-self.problem.layout.rank :]

    @property
    def roles(self) -> Mapping[str, str]:
        return ROLES[self.problem.direction if isinstance(self.problem, ProblemDescriptor) else self.problem.op]

    def storage(self, role: str) -> Storage:
        layout = self.problem.layout
        if role == "columns":
            places, patch = self.letters("opq"), self.letters("zyx")
            if layout.channels_first:
                return Storage(("n", f"gc{patch}", places), "N, channels x taps, places", "gc")
            rows, cols = f"n{places}", f"{patch}c"
            if layout.startswith("G"):
                return Storage(("g", rows, cols), "G, N x places, taps x C", "gc")
            if layout.has_groups or (self.problem.groups or 1) > 1:
                return Storage((rows, "g", cols), "N x places, G, taps x C", "gc")
            return Storage((rows, f"g{cols}"), "N x places, taps x C", "gc")
        label = {"image": layout.value, "output": layout.output}.get(role)
        label = label or getattr(self.problem, "weight_layout", None) or layout.weight
        letters = label.lower().translate(str.maketrans("dhw", "opq") if role == "output" else {})
        return image_storage(label, "c" if role == "image" else "k", letters)

    def declared(self, groups: int) -> dict[str, int]:
        problem = self.problem
        totals = {"c": getattr(problem, "in_channels", None) or getattr(problem, "channels", None)}
        totals["k"] = getattr(problem, "out_channels", None) if problem.op == "conv" else groups
        extents = {"g": groups} | ({} if problem.batch is None else {"n": problem.batch})
        for axis, total in totals.items():
            if total is not None:
                if total % groups:
                    raise ArgumentError(
                        f"the arrays have {groups} groups, which do not divide {total} declared channels"
                    )
                extents[axis] = total // groups
        extents |= zip(self.letters("dhw"), problem.input_size or (), strict=False)
        return extents | dict(zip(self.letters("zyx"), problem.filter_size or (), strict=False))

    def axes(self, extents: Mapping[str, int]) -> tuple[Axis, ...]:
        problem, axes = self.problem, []
        for i, names in enumerate(zip(self.letters("dhw"), self.letters("opq"), self.letters("zyx"), strict=True)):
            mode, upsample = (problem.padding_mode[i], problem.upsample[i]) if problem.op == "conv" else ("zeros", 1)
            pixels, taps, stride, dilation = (
                extents[names[0]],
                extents[names[2]],
                problem.stride[i],
                problem.dilation[i],
            )
            size, span = pixels * upsample, (taps - 1) * dilation + 1
            if problem.padding == "same":
                places = ceil_div(size, stride)
                lacking = maximum((places - 1) * stride + span - size, 0)
                padding = span - 1 if stride == 1 else derived(lacking, f"pad_{names[0]}", size)
                before, after = padding // 2, padding - padding // 2
            else:
                (before, after), padded = problem.padding[i], size + sum(problem.padding[i])
                if span > padded:
                    raise ArgumentError(
                        f"{operand_names(problem)[0]}: a filter of {taps} with dilation {dilation} spans {span} pixels "
                        f"along {names[0].upper()}, but the image with its padding has only {padded}"
                    )
                places = (padded - span) // stride + 1
            if mode == "zeros" or (is_constant(before, 0) and is_constant(after, 0)):  # Every family takes these.
                mode, after = "zeros", 0
            elif reason := padding_too_wide(mode, maximum(before, after), size, names[0].upper()):
                raise ArgumentError(f"{operand_names(problem)[0]}: {reason}")
            if places == 1 and stride > size + before + span:  # Never taken, and it would only widen the indices.
                stride = 1 << int(size + before + span).bit_length()
            dilation = dilation if taps > 1 else 1
            axes.append(Axis(*names, pixels, places, taps, stride, dilation, before, after, mode, upsample))
        return tuple(axes)


def _measure(geometry: _Geometry, arrays: list[tuple[Storage, Given]]) -> tuple[dict[str, int], tuple[Axis, ...]]:
    """Every extent: the declared ones, and the rest from the arrays."""
    problem, image, taps = geometry.problem, geometry.letters("dhw"), geometry.letters("zyx")
    stored_groups = (given.shape[storage.axes.index("g")] for storage, given in arrays if "g" in storage.axes)
    groups = problem.groups or next(stored_groups, 1)
    if not (groups := int(groups)):
        raise ArgumentError(f"{arrays[0][1].name}: expected at least one group; got shape {arrays[0][1].shape}")
    extents = geometry.declared(groups)
    for storage, given in arrays:
        storage.infer(given, extents, f"nck{image}{taps}", f"n{image}")
    for letters, field in ((image, "input_size"), (taps, "filter_size")):
        if any(axis not in extents for axis in letters):
            can_tell = field == "input_size" or problem.op == "conv"
            raise ArgumentError(f"{field}: the operands cannot tell it. Declare it{', or pass out=' * can_tell}")
    # A single pixel, as after pooling, is compiled in: its array is then a plain matrix in every layout.
    if math.prod(extents[axis] for axis in image) == 1:
        extents |= dict.fromkeys(image, 1)
    axes = geometry.axes(extents)
    extents |= {axis.output: axis.output_size for axis in axes}
    for storage, given in arrays:
        storage.infer(given, extents, "nc", "n")
    for storage, given in arrays:
        if "n" not in extents or not all(extents.get(axis) for axis in "".join(storage.axes).replace("n", "")):
            raise ArgumentError(f"{given.name}: only the batch can be empty; got shape {given.shape} ({storage.label})")
        storage.check(given, extents)
    return extents, axes


def _stand_ins(geometry: _Geometry, element: Element, result: Element) -> tuple[Arguments, bool]:
    """Arrays for a problem's declared sizes, and whether those are all of them."""
    problem = geometry.problem
    merged = getattr(getattr(problem, "implementation", None), "merged_groups", None)
    declared = geometry.declared(problem.groups or (merged if merged and problem.layout.has_groups else 1))
    statistics = getattr(problem, "statistics", None)
    channels = round_up(64, statistics) if isinstance(statistics, int) else 64
    extents = (
        {"n": open_size(32, "n"), "c": channels, "k": channels} | dict.fromkeys(geometry.letters("zyx"), 3) | declared
    )
    for i, (image, tap) in enumerate(zip(geometry.letters("dhw"), geometry.letters("zyx"), strict=True)):
        if tap not in declared and image in declared:
            extents[tap] = 1 + 2 * (declared[image] > 2 * problem.dilation[i])
        typical = (4096, 32, 16)[problem.layout.rank - 1] + (extents[tap] - 1) * problem.dilation[i]
        if problem.op == "conv" and problem.padding_mode[i] != "zeros" and problem.padding != "same":
            typical = max(typical, *(end + 1 for end in problem.padding[i]))
        extents.setdefault(image, typical)
    is_declared = extents.keys() == declared.keys()
    extents |= {axis.output: axis.output_size for axis in geometry.axes(extents)}
    roles = {
        subject: Role(geometry.storage(role), result if subject == "acc" else element)
        for subject, role in geometry.roles.items()
    }
    return stand_ins(problem, roles, [extents]), is_declared


def _operand(
    problem: Sliding, subject: str, storage: Storage, given: Given, extents: Mapping[str, int], arguments: Arguments
) -> Operand:
    tensor, named = storage.tensor(given, extents), arguments.named
    if subject == "acc" and arguments.accumulate:
        return Operand(tensor, ElementwiseOp(Call("add", (Name("acc"), Name("out"))), {"out": tensor}))
    return operand(
        problem, subject, tensor, named, lambda name: storage.broadcast(one_array(named[name], name), extents)
    )


def bind_window(problem: Sliding, element: Element, result_element: Element, arguments: Arguments | None) -> Bound:
    geometry = _Geometry(problem)
    is_declared = True
    if arguments is None:
        if problem.op != "conv" and problem.filter_size is None:
            geometry = _Geometry(problem.model_copy(update={"filter_size": (1,) * problem.layout.rank}))
        arguments, is_declared = _stand_ins(geometry, element, result_element)
        is_declared = is_declared and problem.filter_size is not None
    storages = [geometry.storage(role) for role in geometry.roles.values()]
    arrays = [
        one_array(argument, name) for argument, name in zip(arguments.operands, operand_names(problem), strict=True)
    ]
    for given in arrays:
        check_element(given, element, "the problem's dtype")
    results = ("y", "mean", "variance") if getattr(problem, "statistics", None) else ("y",)
    if out := first_out(arguments, results):
        arrays.append(out)
        check_element(arrays[-1], result_element, "the problem's out_dtype")
    for storage, given in zip(storages, arrays, strict=False):
        storage.check_rank(given)
    extents, axes = _measure(geometry, list(zip(storages, arrays, strict=False)))
    if arguments.out is None:
        arrays.append(storages[-1].dense("out", extents, result_element, arguments.result_slot))

    operands = {
        role: _operand(problem, subject, storage, given, extents, arguments)
        for (subject, role), storage, given in zip(geometry.roles.items(), storages, arrays, strict=True)
    }
    window = Window(extents["n"], extents["g"], extents["c"], extents["k"], axes)
    shapes, signature = [arrays[-1].shape], arguments.signature_with(len(results))
    work: Convolution | Rearrangement
    if not isinstance(problem, ProblemDescriptor):
        work = Rearrangement(problem, signature, window, **operands)
    elif problem.statistics is None:
        work = Convolution(problem, signature, window, statistics=None, **operands)
    else:
        storage, counts = _statistics(problem, window)
        further = [storage.result(arguments, position, counts, Element.FP32) for position in (1, 2)]
        shapes += (given.shape for given in further)
        mean, variance = (storage.tensor(given, counts) for given in further)
        work = Convolution(problem, signature, window, statistics=(mean, variance), **operands)
    return Bound(work, shapes, result_element, is_declared=is_declared, further=(Element.FP32,) * len(results[1:]))


def _statistics(problem: ProblemDescriptor, window: Window) -> tuple[Storage, dict[str, int]]:
    """How the mean is stored, and its extents. The axis s counts an image's groups, or the channels."""
    channels = window.groups * (window.k if problem.direction is Direction.FORWARD else window.c)
    if reason := uneven_statistics(problem.statistics, channels):
        raise ArgumentError(reason)
    if isinstance(problem.statistics, int):
        return Storage(("n", "s"), "N, groups", "s"), {"n": window.batch, "s": problem.statistics}
    if not window.batch:
        raise ArgumentError("statistics: a channel's mean needs at least one image; got an empty batch")
    return Storage(("s",), "channels", "s"), {"s": channels}
