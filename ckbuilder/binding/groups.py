"""Binds a grouped GEMM, as lists or packed."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ckbuilder.binding.arguments import SUBJECTS, Argument, Arguments, Bound, Given, names_of
from ckbuilder.binding.stand_ins import Role, stand_ins
from ckbuilder.binding.storage import Storage, check_element, first_out, one_array, operand
from ckbuilder.elements import Element
from ckbuilder.errors import ArgumentError
from ckbuilder.index.dynamic import open_size
from ckbuilder.index.tensors import Operand, Scalar, Signature, Tensor
from ckbuilder.index.values import Dynamic, Value, ceil_div
from ckbuilder.index.work import BlockScales, Gather, Groups, Table
from ckbuilder.limits import MAX_GROUPS
from ckbuilder.problem import GroupedGemmDescriptor
from ckbuilder.problem.expert_steps import SCALE_BLOCK

TYPICAL_GROUPS = ((256, 1024, 1024),) * 8


def _storages(problem: GroupedGemmDescriptor, stacked: int | None = None) -> list[Storage]:
    """Of A, B and E. The one that is `stacked` has an axis of groups in front."""
    storages = []
    for role, (letter, axes) in enumerate(zip(problem.layout, ("mk", "kn", "mn"), strict=True)):
        stored = "g" * (role == stacked) + (axes if letter == "R" else axes[::-1])
        storages.append(Storage(tuple(stored), f"{', '.join(stored.upper())} in layout {problem.layout}", "kkn"[role]))
    return storages


def _measure(
    storages: list[Storage],
    arrays: list[Given],
    elements: list[Element],
    declared: Mapping[str, int],
    dynamic: str,
    fields: Sequence[str] = ("dtype", "dtype", "out_dtype"),
) -> dict[str, int]:
    extents = dict(declared)
    for storage, given, element, field in zip(storages, arrays, elements, fields, strict=False):
        check_element(given, element, f"the problem's {field}")
        storage.check_rank(given)
        storage.infer(given, extents, "gmnk", dynamic)
        storage.check(given, extents)
    return extents


def _check_count(name: str, count: int, problem: GroupedGemmDescriptor) -> None:
    if problem.sizes is not None and count != len(problem.sizes):
        raise ArgumentError(f"{name}: expected the {len(problem.sizes)} groups that sizes declares; got {count}")
    if count > MAX_GROUPS:
        raise ArgumentError(f"{name}: expected at most {MAX_GROUPS} groups; got {count}")


def _bind_packed(problem: GroupedGemmDescriptor, elements: list[Element], arguments: Arguments) -> Bound:
    ends = one_array(arguments.offsets, "offsets")
    check_element(ends, Element.INT32, "running totals")
    if len(ends.shape) != 1 or not ends.shape[0]:
        raise ArgumentError(f"offsets: expected a vector with one end for each group; got shape {ends.shape}")
    _check_count("offsets", ends.shape[0], problem)
    arrays = [one_array(argument, name) for argument, name in zip(arguments.operands, "ab", strict=True)]
    ragged = "k" if len(arrays[1].shape) == 2 else "m"
    storages = _storages(problem, 2 if ragged == "k" else 1)
    declared = {"g": int(ends.shape[0])}
    for axis, values in zip("mnk", zip(*problem.sizes or (), strict=True), strict=False):
        if axis != ragged:
            if len(set(values)) > 1:
                raise ArgumentError(
                    f"offsets: packed groups share one {axis.upper()}, and sizes declares several. Pass lists"
                )
            declared[axis] = values[0]
    if ragged == "k" and (problem.gate or problem.block_scales):
        raise ArgumentError(f"b: a gate and block_scales need a matrix for each group; got shape {arrays[1].shape}")
    if ragged == "m" and problem.gather == "b":
        raise ArgumentError(f"b: gather='b' needs one matrix, whose K the groups divide; got shape {arrays[1].shape}")
    b_is_ocp = problem.block_scales and (arrays[1].element, elements[1]) == (Element.FP8_OCP, Element.FP8_FNUZ)
    if b_is_ocp:
        arrays[1] = replace(arrays[1], element=Element.FP8_FNUZ)

    # A gathered operand is measured as if it were gathered already.
    measured, gather, source = list(arrays), None, int(problem.gather == "b")
    if problem.gather:
        storages[source].check_rank(arrays[source])
        rows, place = _index(arguments), storages[source].axes.index(ragged)
        shape = tuple(rows.shape[0] if i == place else size for i, size in enumerate(arrays[source].shape))
        measured[source] = replace(arrays[source], shape=shape, name=f"{problem.gather}[rows]")
        index = Storage(("r",), "rows", "r").tensor(rows, {"r": open_size(rows.shape[0], "r")})
        gather = Gather(index, open_size(arrays[source].shape[place], "s"))
    extents = _measure(storages, measured, elements, declared, ragged)
    if extents[ragged] >= 2**31:
        raise ArgumentError(f"a: int32 offsets reach 2**31 - 1 along {ragged.upper()}; got {int(extents[ragged])}")
    if problem.gate and extents["n"] % 2:
        raise ArgumentError(f"b: a gate takes columns in pairs, so expected an even N; got shape {arrays[1].shape}")
    stored_extents = [extents] * 3
    if gather:
        stored_extents[source] = extents | {ragged: gather.source_extent}

    result_extents = extents | {"n": extents["n"] // 2} if problem.gate else extents
    results = ("gated", "ungated") if problem.keep_ungated else ("e",)
    if out := first_out(arguments, results):
        _measure(storages[2:], [out], elements[2:], result_extents, ragged, ["out_dtype"])
    result = storages[2].result(arguments, 0, result_extents, elements[2])
    if problem.keep_ungated:
        arrays.append(storages[2].result(arguments, 1, extents, elements[2]))
    elif problem.gate:  # The ungated result is never stored. Only its shape matters, to the epilogue's arrays.
        arrays.append(storages[2].dense("ungated", extents, elements[2], arguments.result_slot))
    else:
        arrays.append(result)

    def packed(subject: str, storage: Storage, given: Given, own: Mapping[str, int]) -> Operand:
        def tensor_of(name: str) -> Tensor:
            array = one_array(arguments.named[name], name)
            if len(array.shape) == 3 and len(storage.axes) == 2:  # It differs between groups.
                return replace(storage, axes=("g", *storage.axes), label=f"G, {storage.label}").broadcast(array, own)
            return storage.broadcast(array, own)

        return operand(problem, subject, storage.tensor(given, own), arguments.named, tensor_of)

    a, b, e = map(packed, SUBJECTS, storages, arrays, stored_extents)
    work = Groups(
        problem,
        arguments.signature_with(len(results)),
        "ragged_k" if ragged == "k" else "ragged_m",
        extents,
        a,
        b,
        e,
        ends=Storage(("g",), "G", "g").tensor(ends, extents),
        gather=gather,
        gated=storages[2].tensor(result, result_extents) if problem.gate else None,
        scales=BlockScales(*_scales(storages, stored_extents, arguments), b_is_ocp) if problem.block_scales else None,
    )
    if problem.keep_ungated:
        return Bound(work, [result.shape, arrays[2].shape], elements[2], further=(elements[2],))
    return Bound(work, [result.shape], elements[2])


def _index(arguments: Arguments) -> Given:
    rows = one_array(arguments.named["rows"], "rows")
    check_element(rows, Element.INT32, "indices")
    if len(rows.shape) != 1:
        raise ArgumentError(f"rows: expected a vector of indices; got shape {rows.shape}")
    return rows


def _in_blocks(extents: Mapping[str, int]) -> dict[str, int]:
    """The extents of the scales."""
    return {axis: ceil_div(extent, SCALE_BLOCK) if axis in "nk" else extent for axis, extent in extents.items()}


def _scales(storages: list[Storage], extents: list[dict[str, int]], arguments: Arguments) -> tuple[Tensor, Tensor]:
    """Each operand's scales are laid out as it is."""
    tensors = []
    for name, storage, own in zip(("a_scale", "b_scale"), storages, map(_in_blocks, extents), strict=False):
        given = one_array(arguments.named[name], name)
        check_element(given, Element.FP32, "scales")
        replace(storage, label=f"{storage.label}, with N and K in blocks of {SCALE_BLOCK}").check(given, own)
        tensors.append(storage.tensor(given, own))
    return tensors[0], tensors[1]


def packed_stand_ins(problem: GroupedGemmDescriptor, elements: list[Element], ragged: str) -> Arguments:
    """Dense arguments for groups that divide the axis `ragged`. A gathered operand has a row for each index."""
    sizes = problem.sizes or TYPICAL_GROUPS
    extents = dict(zip("mnk", sizes[0], strict=True))
    extents |= {"g": len(sizes), ragged: sum(size["mnk".index(ragged)] for size in sizes)}
    storages = _storages(problem, 2 if ragged == "k" else 1)
    listed = stand_ins(problem, dict(zip(SUBJECTS, map(Role, storages, elements), strict=True)), [extents])

    def only(argument: Argument) -> Argument:
        return argument[0] if isinstance(argument, list) else argument

    named = {name: only(argument) for name, argument in listed.named.items()}
    slots = itertools.count(listed.result_slot)
    if problem.gather:
        named["rows"] = Given.dense("rows", (extents[ragged],), Element.INT32, next(slots))
    for name, storage in zip(("a_scale", "b_scale") * problem.block_scales, storages, strict=False):
        named[name] = storage.dense(name, _in_blocks(extents), Element.FP32, next(slots))
    offsets = Given.dense("offsets", (len(sizes),), Element.INT32, next(slots))
    return Arguments(tuple(map(only, listed.operands)), named, next(slots), offsets)


def _each(argument: Argument | None, name: str, count: int, may_be_shared: bool = False) -> list[Given]:
    if may_be_shared and isinstance(argument, Given):
        return [argument] * count
    if not isinstance(argument, list) or len(argument) != count:
        got = f"{len(argument)}" if isinstance(argument, list) else "no list"
        raise ArgumentError(f"{name}: expected a list of {count} arrays, one for each group; got {got}")
    return argument


def _bind_lists(problem: GroupedGemmDescriptor, elements: list[Element], arguments: Arguments) -> Bound:
    first = arguments.operands[0]
    if not isinstance(first, list):
        raise ArgumentError("a: expected a list of matrices, or a packed array together with offsets=; got neither")
    count, storages = len(first), _storages(problem)
    _check_count("a", count, problem)
    lists = [first, _each(arguments.operands[1], "b", count)]
    lists += [] if arguments.out is None else [_each(arguments.out, "out", count)]
    named = {name: _each(x, name, count, True) for name, x in arguments.named.items() if not isinstance(x, Scalar)}

    shapes, sizes = [], []
    tensors: dict[tuple[str, str | None], list[Tensor]] = {}
    for group in range(count):
        arrays = [each[group] for each in lists]
        declared = dict(zip("mnk", problem.sizes[group], strict=True)) if problem.sizes else {}
        extents = _measure(storages, arrays, elements, declared, "mnk")
        if arguments.out is None:
            arrays.append(storages[2].dense("out", extents, elements[2], arguments.result_slot + group))
        shapes.append(arrays[2].shape)
        made: dict[tuple[str, str | None], Tensor] = {}
        for subject, storage, given in zip(SUBJECTS, storages, arrays, strict=True):
            made[subject, None] = storage.tensor(given, extents)
            for name in named.keys() & names_of(problem, subject):
                check_element(named[name][group], named[name][0].element, "as in the first group")
                made[subject, name] = storage.broadcast(named[name][group], extents)
        if extents["m"] and extents["n"]:
            sizes.append((extents["m"], extents["n"], extents["k"]))
            for key, tensor in made.items():
                tensors.setdefault(key, []).append(tensor)
    signature = Signature(1, arguments.scalars)
    if not sizes:  # Nothing will be launched, but the kernel still has a name.
        stand_in = problem.model_copy(update={"sizes": TYPICAL_GROUPS})
        return Bound(bind_groups(stand_in, elements, None).work, shapes, elements[2], is_list=True)

    table = Table([(int(m), int(n), int(k)) for m, n, k in sizes])
    all_extents: dict[str, Value] = {
        axis: table.column(column) for axis, column in zip("mnk", zip(*sizes, strict=True), strict=True)
    }
    all_extents["g"] = Dynamic(len(sizes), "groups")

    def listed(subject: str) -> Operand:
        main = table.tensor(tensors[subject, None])
        return operand(problem, subject, main, arguments.named, lambda name: table.tensor(tensors[subject, name]))

    a, b, e = map(listed, SUBJECTS)
    return Bound(Groups(problem, signature, "list", all_extents, a, b, e, table), shapes, elements[2], is_list=True)


def bind_groups(problem: GroupedGemmDescriptor, elements: list[Element], arguments: Arguments | None) -> Bound:
    """`elements` are those of A, B and E."""
    if problem.expert_fields and arguments is None:
        bound = _bind_packed(problem, elements, packed_stand_ins(problem, elements, problem.usual_ragged_axis))
        return replace(bound, is_declared=problem.sizes is not None)
    if problem.expert_fields and arguments and arguments.offsets is None:
        raise ArgumentError(f"offsets: {next(iter(problem.expert_fields))} takes packed groups; got no offsets")
    if arguments is None:
        roles = dict(zip(SUBJECTS, map(Role, _storages(problem), elements), strict=True))
        arguments = stand_ins(
            problem, roles, [dict(zip("mnk", size, strict=True)) for size in problem.sizes or TYPICAL_GROUPS]
        )
        return replace(_bind_lists(problem, elements, arguments), is_declared=problem.sizes is not None)
    return (_bind_lists if arguments.offsets is None else _bind_packed)(problem, elements, arguments)
