import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ckbuilder.errors import ProblemFileError
from ckbuilder.problem import ProblemDescriptor, SkippedLineWarning, load_problems
from ckbuilder.problem.miopen import read_log

FLAGS = "-n 8 -c 6 -H 20 -W 30 -k 4 -y 3 -x 5 -p 1 -q 2 -u 2 -v 1 -l 1 -j 2 -g 2"
LINE = f"MIOpenDriver convfp16 {FLAGS} -F 1"
PROBLEM = ProblemDescriptor(
    layout="NCHW",
    dtype="fp16",
    batch=8,
    groups=2,
    in_channels=6,
    out_channels=4,
    input_size=(20, 30),
    filter_size=(3, 5),
    padding=(1, 2),
    stride=(2, 1),
    dilation=(1, 2),
)


def problems(text):
    return [entry.problem for entry in load_problems(text)]


@pytest.mark.parametrize(
    "text",
    [
        LINE,
        f"7 MIOpen(HIP)   0.088: Command [LogCmdConvolution] ./bin/{LINE} -m conv -t 1 -S -1 -M 0",
        f"miopenConvolutionForward: MIOpenDriver: convfp16 {FLAGS} -m conv -t 1",
        f"$ A=1 {LINE.replace('Driver', 'Driver.exe')}  $MORE 2>&1 | tee -a log",
        f"It fails with `{LINE}` on one card.",
        f"\x1b[32m{LINE}\x1b[0m",
        LINE.replace(" -k", " \\\r\n  -k"),
        str(LINE.split()),
        f"{LINE} -F 0 --conv_stride_d 0 '-#' 0 -\\& 0 -F 1  # -n 2",
    ],
)
def test_forms(text):
    assert problems(text) == [PROBLEM]


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ("-F 4 -b 1", {"direction": "backward_weight"}),
        ("-b 1", {"epilogue": "acc + bias"}),
        ("-I NHWC -O NHWC -f NHWC", {"layout": "NHWC"}),
        ("--fil_layout nhwc", {"weight_layout": "KYXC"}),
        ("-z valid", {}),  # The mode is ignored with a dilation.
        ("-j 1 -z same", {"dilation": 1, "padding": (0, 2)}),
        ("-g 0", {"groups": 1}),
    ],
)
def test_flags(flags, changes):
    assert problems(f"{LINE} {flags}") == [PROBLEM.model_copy(update=changes)]


def test_three_dimensions_and_all_directions():
    found = problems("MIOpenDriver convbfp16 --spatial_dim 3 --in_d 9 -@ 2 -$ 1")
    assert [each.direction for each in found] == ["forward", "backward_data", "backward_weight"]
    assert (found[0].layout, found[0].dtype, found[0].batch) == ("NCDHW", "bf16", 100)
    assert (found[0].input_size, found[0].filter_size, found[0].padding[0]) == ((9, 32, 32), (2, 3, 3), (1, 1))


def test_transposed():
    (problem,) = problems(f"{LINE} -m trans -Y 1")
    y = torch.conv_transpose2d(
        torch.zeros(8, 6, 20, 30), torch.zeros(6, 2, 3, 5), None, (2, 1), (1, 2), (1, 0), 2, (1, 2)
    )
    assert (problem.direction, problem.out_channels) == ("backward_data", 6)
    assert (problem.batch, problem.in_channels, *problem.input_size) == y.shape
    assert problems(f"Command [LogCmdConvolution] {LINE} -m trans -Y 1 -k 2") == [problem]


def test_a_log_counts_repeats_and_reports_what_it_skips(tmp_path):
    lines = ["noise \udcff", LINE, "MIOpenDriver bnorm -n 1", f"{LINE} -Z 1", f"{LINE} -F 3", f"{LINE} -Z 1"]
    (tmp_path / "run.log").write_text("\r\n".join(lines), errors="surrogateescape")
    with pytest.warns(SkippedLineWarning, match="run.log: skipped line 4 and 1 more: --tensor_vect"):
        entries = load_problems(tmp_path / "run.log")
    assert [(entry.name, entry.count) for entry in entries] == [("run:2/forward", 2), ("run:5/backward_data", 1)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("MIOpenDriver convbfp8", "convbfp8"),
        ("MIOpenDriver CBAInferfp16 -F 4", "CBAInferfp16"),
        (f"{LINE} -I NHWC", "same --in_layout and --out_layout"),
        (f"{LINE} -U fp8", "in_cast_type"),
        (f"{LINE} --batchsiz 2", "did you mean '--batchsize'"),
        (f"{LINE} -n 1 2 -c 4", "got '2'"),
        (f"{LINE} -n $N", "whole number"),
        (f"{LINE} -n", "no value"),
        (f"{LINE} -u 0 -j 1 -z same", "strides"),
        (f"{LINE} -y 40", "spans 40"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(ProblemFileError, match=f"line 2: .*{message}"):
        load_problems(f"\n{text}")


def test_outside_log(shared):
    path = shared / "cases/miopen.log"
    entries, skipped = read_log(path.read_text().splitlines(), "log")
    assert len(entries) > 35
    assert [reason.split(":")[0] for reason in skipped] == ["line 11"]  # Its output would have no pixels.


def test_a_log_past_its_limit_is_refused_before_any_line_is_understood(monkeypatch):
    monkeypatch.delattr("ckbuilder.problem.miopen._problems")
    with pytest.raises(ProblemFileError, match="line 100001: expected at most 100000 different commands"):
        read_log((f"MIOpenDriver conv -n {batch}" for batch in range(10**6)), "log")


PAIRS = st.tuples(
    st.sampled_from([*FLAGS.split()[::2], "-m", "-z", "-F", "-_", "-Y", "-I"]),
    st.integers(-1, 4).map(str) | st.sampled_from(["trans", "same", "9" * 19, "NHWC"]) | st.text(max_size=3),
).map(" ".join)


@settings(max_examples=300)
@given(st.lists(PAIRS | st.text(max_size=3), max_size=5).map(" ".join))
def test_any_line_gives_problems_or_our_error(flags):
    entries, skipped = read_log([f"MIOpenDriver conv {flags}"], "log")
    assert bool(entries) != bool(skipped)
    assert all(reason.isprintable() for reason in skipped)
