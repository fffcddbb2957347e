"""`builder.describe()` names the problem, the kernels and their parameters."""

import pytest

from calls.small import CONVOLUTION, FOLD, GROUPS, SIZES, builder
from ckbuilder import UnsupportedProblem


def sections(text):
    """Each heading, with the indented lines under it."""
    found = []
    for line in text.splitlines():
        if line.startswith("  "):
            found[-1][1].append(line.strip())
        else:
            found.append((line, []))
    return found


def table(lines):
    return dict(line.split(maxsplit=1) for line in lines)


@pytest.mark.parametrize(
    ("fields", "target"),
    [
        (CONVOLUTION | SIZES | {"direction": "backward_weight", "implementation": {"split_k": 2}}, "gfx942"),
        (CONVOLUTION | SIZES | {"groups": 8}, "gfx1100"),
        (CONVOLUTION | SIZES | {"dtype": "bf16", "in_channels": 512, "out_channels": 512, "batch": 256}, "sm_90"),
        (GROUPS | {"sizes": [[3, 8, 16]]}, "host"),
        (FOLD | {"batch": 1, "channels": 4}, "host"),
    ],
)
def test_it_tells_what_would_be_built(fields, target):
    listing = builder(fields, target)
    best = listing.candidates()[0]
    (problem, given), (kernels, names), (parameters, settings) = sections(listing.describe())
    assert problem == f"Problem: {listing.problem.op}"
    assert (table(given)["layout"], table(given)["dtype"]) == (fields["layout"], fields["dtype"])
    assert table(given).get("implementation.split_k") == ("2" if "implementation" in fields else None)
    assert target in kernels and names == listing.kernel_names()
    assert parameters == f"Parameters of {best.family}:"
    assert table(settings) == {name: str(value) for name, value in best.settings.items()}


def test_it_says_when_sizes_are_open():
    assert "typical values of the open sizes" in builder(CONVOLUTION).describe()


def test_many_groups_stay_short():
    text = builder(GROUPS, sizes=[[3, 8, 16]] * 500).describe()
    assert "and 496 more" in text and len(text) < 1000


def test_an_expression_stays_on_its_line():
    text = builder(CONVOLUTION, epilogue="relu(acc\n+\x1c größe)\r").describe()
    assert table(sections(text)[0][1])["epilogue"] == r"relu(acc\n+\x1c größe)\r"
    assert all(line.isprintable() for line in text.split("\n"))


def test_it_gives_the_reasons_if_no_kernel_fits():
    with pytest.raises(UnsupportedProblem, match="no matrix instruction"):
        builder(CONVOLUTION, "gfx906", gemm="xdl").describe()
