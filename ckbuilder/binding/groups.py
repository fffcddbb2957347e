"""Binds a grouped GEMM, as lists or packed."""

from collections.abc import Mapping
from dataclasses import replace

from ckbuilder.binding.arguments import SUBJECTS, Argument, Arguments, Bound, Given, names_of
from ckbuilder.binding.stand_ins import Role, stand_ins
from ckbuilder.binding.storage import Storage, check_element, one_array, operand
from ckbuilder.elements import Element
from ckbuilder.errors import ArgumentError
from ckbuilder.index.tensors import Operand, Scalar, Signature, Tensor
from ckbuilder.index.values import Dynamic, Value
from ckbuilder.index.work import Groups, Table
from ckbuilder.limits import MAX_GROUPS
from ckbuilder.problem import GroupedGemmDescriptor

TYPICAL_GROUPS = ((256, 1024, 1024),) * 8


def _storages(problem: GroupedGemmDescriptor, stacked: int | None = None) -> list[Storage]:
    """Of A, B and E. The one that is `stacked` has an axis of groups in front."""
    storages = []
    for role, (letter, axes) in enumerate(zip(problem.layout, ("mk", "kn", "mn"), strict=True)):
        stored = "g" * (role == stacked) + (axes if letter == "R" else axes[::-1])
        storages.append(Storage(tuple(stored), f"{', '.join(stored.upper())} in layout {problem.layout}", "kkn"[role]))
    return storages


def _measure(
    storages: list[Storage], arrays: list[Given], elements: list[Element], declared: Mapping[str, int], dynamic: str
) -> dict[str, int]:
    extents = dict(declared)
    for storage, given, element, field in zip(
        storages, arrays, elements, ("dtype", "dtype", "out_dtype"), strict=False
    ):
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
    arrays += [] if arguments.out is None else [one_array(arguments.out, "out")]
    extents = _measure(storages, arrays, elements, declared, ragged)
    if extents[ragged] >= 2**31:
        raise ArgumentError(f"a: int32 offsets reach 2**31 - 1 along {ragged.upper()}; got {int(extents[ragged])}")
    if arguments.out is None:
        arrays.append(storages[2].dense("out", extents, elements[2], arguments.result_slot))

    def packed(subject: str, storage: Storage, given: Given) -> Operand:
        def tensor_of(name: str) -> Tensor:
            array = one_array(arguments.named[name], name)
            if len(array.shape) == 3 and len(storage.axes) == 2:  # It differs between groups.
                return replace(storage, axes=("g", *storage.axes), label=f"G, {storage.label}").broadcast(
                    array, extents
                )
            return storage.broadcast(array, extents)

        return operand(problem, subject, storage.tensor(given, extents), arguments.named, tensor_of)

    a, b, e = map(packed, SUBJECTS, storages, arrays)
    offsets = Storage(("g",), "G", "g").tensor(ends, extents)
    work = Groups(
        problem, arguments.signature, "ragged_k" if ragged == "k" else "ragged_m", extents, a, b, e, ends=offsets
    )
    return Bound(work, [arrays[2].shape], elements[2])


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
    if arguments is None:
        roles = dict(zip(SUBJECTS, map(Role, _storages(problem), elements), strict=True))
        arguments = stand_ins(
            problem, roles, [dict(zip("mnk", size, strict=True)) for size in problem.sizes or TYPICAL_GROUPS]
        )
        return replace(_bind_lists(problem, elements, arguments), is_declared=problem.sizes is not None)
    return (_bind_lists if arguments.offsets is None else _bind_packed)(problem, elements, arguments)
