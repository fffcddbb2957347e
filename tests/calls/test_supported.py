"""docs/supported.md says what the families really take."""

from functools import cache
from itertools import product
from pathlib import Path

import pytest

from calls.small import builder
from ckbuilder import Layout
from ckbuilder.binding import Arguments, Given, bind
from ckbuilder.elements import Element
from ckbuilder.families import FAMILIES, rank
from ckbuilder.targets import parse_target

PAGE = Path(__file__).parents[2] / "docs/supported.md"
AMD = ("gfx906", "gfx908", "gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201")
TARGETS = (*AMD, "sm_80", "sm_89", "sm_90", "host")
WITH_CORES = tuple(target for target in TARGETS if parse_target(target).matrix)
TYPES = ("fp64", "fp32", "fp16", "bf16", "fp8", "bf8", "int8", "uint8")
WINDOW = {"layout": "NHWC", "dtype": "fp16", "batch": 2, "input_size": 16, "filter_size": 3, "padding": 1}
LAYER = WINDOW | {"in_channels": 64, "out_channels": 64}
NORM = {"op": "normalization", "kind": "batch", "layout": "NHWC", "dtype": "fp16", "channels": 64}
JOBS = {
    "forward": LAYER,
    "backward data": LAYER | {"direction": "backward_data"},
    "backward weight": LAYER | {"direction": "backward_weight"},
    "grouped GEMM": {"op": "grouped_gemm", "layout": "RCR", "dtype": "fp16", "sizes": [[256, 128, 64]] * 2},
    "column to image": WINDOW | {"op": "column_to_image", "channels": 64},
    "image to column": WINDOW | {"op": "image_to_column", "channels": 64},
    "norm": NORM,
    "norm's gradients": NORM | {"direction": "backward"},
    "expert step": {"op": "expert_step", "step": "sum", "dtype": "fp16"},
}
CAUSAL = {"op": "causal_conv", "layout": "NWC", "dtype": "fp16"}
SHAPES = ({}, {"groups": 64, "filter_size": 7}, {"groups": 16}, {"in_channels": 3}, {"in_channels": 3, "stride": 3})
SHAPES += ({"in_channels": 1, "out_channels": 1}, {"in_channels": 1, "filter_size": 8, "stride": 4})
"""Of convolutions. Each family takes at least one."""
REQUESTS = {
    "`tile`": {"tile": [64, 64, 32]},
    **{f"`pipeline` v{number}": {"pipeline": f"v{number}"} for number in range(1, 6)},
    "`pipeline` async": {"pipeline": "async"},
    "`scheduler` intrawave": {"scheduler": "intrawave"},
    "`scheduler` interwave": {"scheduler": "interwave"},
    "`split_k`": {"split_k": 2},
    "`merged_groups`": {"merged_groups": 2},
    "`algorithm` explicit": {"algorithm": "explicit"},
    "`fast_sums`, with fp8": {"fast_sums": True},
}


def has_gemm(fields):
    return fields.get("op", "conv") in ("conv", "grouped_gemm")


def has_type(fields, dtype):
    return dtype in (None, *{"normalization": TYPES[:4], "expert_step": TYPES[1:4]}.get(fields.get("op"), TYPES))


def usable(fields, target, **changes):
    if not has_type(fields, changes.get("dtype")):
        return set()
    listing = builder(fields, target, **changes)
    candidates = listing.candidates()
    if listing.problem.op == "grouped_gemm":  # A builder lists for lists; some families take only packed groups.
        parsed = parse_target(target)
        element = listing.problem.dtype.element(parsed.fp8)
        rows = (512, 64) if listing.problem.layout[0] == "R" else (64, 512)
        weights = (2, 128, 64) if listing.problem.layout[1] == "C" else (2, 64, 128)
        operands = Given.dense("a", rows, element, 0), Given.dense("b", weights, element, 1)
        packed = Arguments(operands, {}, 3, offsets=Given.dense("offsets", (2,), Element.INT32, 2))
        candidates += rank(bind(listing.problem, parsed.fp8, packed).work, parsed)
    return {each.family for each in candidates if each.refusal is None}


def among(found, everything):
    """As the page words a subset."""
    found = tuple(each for each in everything if each in found)
    return {everything: "all", AMD: "AMD", WITH_CORES: "with matrix cores", (): "none"}.get(found) or ", ".join(found)


def target_rows():
    for target in TARGETS:
        types = {dtype for dtype in TYPES if usable(JOBS["grouped GEMM"], target, gemm="xdl", dtype=dtype)}
        types |= (
            {"tf32"} if usable(JOBS["grouped GEMM"], target, dtype="fp32", implementation={"tf32": True}) else set()
        )
        wmma = "yes" if usable(JOBS["grouped GEMM"], target, gemm="wmma") else "no"
        yield f"| `{target}` | {among(types, (*TYPES, 'tf32'))} | {wmma} | `{parse_target(target).fp8.value}` |"


def family_rows():
    @cache
    def takers(job, shape, target, **changes):
        return usable(JOBS[job] | SHAPES[shape], target, **changes)

    problems = [(job, shape) for job in JOBS for shape in range(len(SHAPES) if "in_channels" in JOBS[job] else 1)]
    for name in (family.name for family in FAMILIES):
        if name in usable(CAUSAL, "host"):  # Its descriptor takes only these types.
            types = [each for each in ("fp32", "fp16", "bf16") if name in usable(CAUSAL, "host", dtype=each)]
            targets = among([target for target in TARGETS if name in usable(CAUSAL, target)], TARGETS)
            yield f"| `{name}` | causal convolution | none | {targets} | {among(types, TYPES)} |"
            continue
        found = [(*problem, target) for problem in problems for target in ("host", "gfx942", "sm_90")]
        found = [each for each in found if name in takers(*each)]
        assert found, f"{name} takes none of SHAPES: add one"
        job, shape, home = found[0]
        gemms = [gemm for gemm in ("xdl", "dl") if has_gemm(JOBS[job]) and name in takers(job, shape, home, gemm=gemm)]
        targets = among([target for target in TARGETS if name in takers(job, shape, target)], TARGETS)
        homes = [target for *problem, target in found if problem == [job, shape]]  # No one chip has every instruction.
        types = among([each for each in TYPES if any(name in takers(job, shape, t, dtype=each) for t in homes)], TYPES)
        jobs = among({each[0] for each in found}, tuple(JOBS))
        gemm = ", ".join(gemms) or ("auto" if has_gemm(JOBS[job]) else "none")
        yield f"| `{name}` | {jobs} | {gemm} | {targets} | {types} |"


def request_rows():
    for label, request in REQUESTS.items():
        problems = (LAYER | {"groups": 2}, JOBS["grouped GEMM"])
        changes = {"implementation": request, "dtype": "fp8" if "fast_sums" in request else "fp16"}
        cells = [among([t for t in TARGETS if usable(each, t, **changes)], TARGETS) for each in problems]
        yield f"| {label} | {' | '.join(cells)} |"


@pytest.mark.parametrize(
    ("heading", "rows"), [("Targets", target_rows), ("Families", family_rows), ("Requests", request_rows)]
)
def test_a_table_is_true(heading, rows):
    """A row may go on with a column of remarks."""
    section = PAGE.read_text(encoding="utf-8").split(f"## {heading}")[1].split("## ")[0]
    written, true = [line for line in section.splitlines() if line.startswith("| `")], list(rows())
    missing = [row for row in true if not any(line.startswith(row) for line in written)]
    assert not missing, "the page lacks these rows:\n" + "\n".join(missing)
    assert len(written) == len(true)


@pytest.mark.parametrize("step", [47, pytest.param(1, marks=pytest.mark.full)], ids=["a sample", "all"])
def test_every_problem_has_a_kernel_on_every_target(step):
    layouts = {job: map("".join, product("RC", repeat=3)) if job == "grouped GEMM" else Layout for job in JOBS}
    problems = [JOBS[job] | {"layout": layout} for job in JOBS if "layout" in JOBS[job] for layout in layouts[job]]
    for fields, dtype, target in list(product(problems, TYPES, TARGETS))[::step]:
        assert usable(fields, target, dtype=dtype) or not has_type(fields, dtype), (fields, dtype, target)
        assert not has_gemm(fields) or usable(fields, target, dtype=dtype, gemm="dl")
