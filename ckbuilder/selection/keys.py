"""What a tuned winner is stored under."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ckbuilder.index.causal import CausalConvolution
from ckbuilder.index.tensors import Operand
from ckbuilder.index.values import Dynamic, Expr, Value
from ckbuilder.index.work import Convolution, ExpertStep, Groups, Normalization, Work


@dataclass(frozen=True)
class Key:
    """What a winner is for. It tells of the arrays' order in memory, not of the descriptor's layout."""

    call: str
    """Files hold this text, so its wording must not change."""
    sizes: tuple[int, ...]
    """Those that may change from call to call."""
    is_open: bool

    def covers(self, sizes: Sequence[int]) -> bool:
        """Whether a winner for these sizes applies. Open ones need only round up to the same powers of two."""
        if len(sizes) != len(self.sizes):
            return False
        if not self.is_open:
            return tuple(sizes) == self.sizes
        pairs = zip(sizes, self.sizes, strict=True)
        return all((theirs - 1).bit_length() == (ours - 1).bit_length() for theirs, ours in pairs)

    def distance(self, sizes: Sequence[int]) -> int:
        """The sum of the relative differences, times a common denominator that keeps it an integer."""
        own = [max(size, 1) for size in self.sizes]
        others = (math.prod(own[:axis] + own[axis + 1 :]) for axis in range(len(own)))
        return sum(abs(theirs - ours) * rest for theirs, ours, rest in zip(sizes, self.sizes, others, strict=True))


def _innermost(operands: Sequence[Operand], extents: Mapping[str, Value]) -> str:
    """Each array's most nearly contiguous axis."""
    letters = []
    for operand in operands:
        steps = ((axis, step) for axis, step in operand.tensor.strides.items() if extents.get(axis) != 1)
        letters.append(min(((abs(x), axis) for axis, x in steps if not isinstance(x, Expr) and x), default=(0, "-"))[1])
    return "".join(letters)


def key_of(work: Work) -> Key:
    problem = work.problem
    words = [str(getattr(problem, "direction", problem.op)), f"{problem.dtype}>{problem.result_dtype}"]
    sizes: Sequence[Value]
    extents: Mapping[str, Value]
    if isinstance(work, Normalization):
        extents = work.extents
        words += ["norm", work.problem.kind, work.problem.statistics, *work.problem.gradients]
        words += [f"g{extents['g']}", f"c{extents['c']}", f"inner={_innermost((Operand(work.x), work.y), extents)}"]
        sizes = [extent for axis, extent in extents.items() if axis not in "gc"]
        is_open = any(isinstance(size, Dynamic) for size in sizes)
    elif isinstance(work, ExpertStep):
        words += [work.problem.step, *(f"{axis}{work.extents[axis]}" for axis in "ekc" if axis in work.extents)]
        sizes, is_open = [work.extents["t"]], True
    elif isinstance(work, CausalConvolution):
        extents = work.extents
        words += [problem.op, *(f"{axis}{extents[axis]}" for axis in "gxs"), f"activation={work.problem.activation}"]
        words += sorted(work.problem.arrays)
        words.append(f"inner={_innermost([Operand(work.tensors['x'])], {**extents, 'n': 1})}")
        sizes = [extents["n"], extents["w"]]
        is_open = any(isinstance(size, Dynamic) for size in sizes)
        words += ["open"] * is_open
    elif not isinstance(work, Groups):
        window, axes, extents = work.window, work.window.axes, work.window.extents
        words += [f"{axis}{extents[axis]}" for axis in "gck"]
        for letter, field in (("f", "taps"), ("s", "stride"), ("d", "dilation")):
            words.append(letter + "x".join(str(getattr(axis, field)) for axis in axes))
        same = work.problem.padding == "same" and any(axis.stride > 1 for axis in axes)  # It varies with the image.
        words.append("psame" if same else "p" + "x".join(str(int(axis.before)) for axis in axes))
        if window.is_resampled:
            words += ["x".join(axis.padding_mode for axis in axes), "u" + "x".join(str(axis.upsample) for axis in axes)]
        arrays = (work.image, work.weight, work.output) if isinstance(work, Convolution) else (work.image, work.columns)
        words.append(f"inner={_innermost(arrays, window.extents | {'n': 1})}")
        sizes = [window.batch, *(axis.size for axis in axes)]
        # Open sizes are not compiled in, which makes for other candidates and other times.
        letters = zip(["n", *(axis.image for axis in axes)], sizes, strict=True)
        open_axes = "".join(letter for letter, size in letters if isinstance(size, Dynamic))
        is_open = bool(open_axes)
        words += [f"open={open_axes}"] * is_open
    elif work.table:
        ms, ns, ks = zip(*work.table.sizes, strict=True)
        sizes, is_open = [len(ms), sum(ms), max(ns), max(ks)], work.problem.sizes is None
        words += ["list", problem.layout, *["open"] * is_open]
    else:
        words += [work.form, *(f"{axis}{work.extents[axis]}" for axis in "gmnk" if axis != work.form[-1])]
        words.append(f"inner={_innermost((work.a, work.b, work.e), work.extents)}")
        sizes, is_open = [work.extents[work.form[-1]]], True
    wishes = problem.model_dump(include={"gemm", "epilogue", "a_op", "b_op", "implementation"}, exclude_defaults=True)
    wishes |= wishes.pop("implementation", {}) | getattr(problem, "expert_fields", {})
    words += [f"{field}={value}" for field, value in sorted(wishes.items())]
    return Key(" ".join(words), tuple(size for size in sizes if not isinstance(size, Expr)), is_open)
