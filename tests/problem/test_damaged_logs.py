"""Text as editors, terminals and log collectors leave it gives the problem that was written, or says why not."""

import json
import textwrap
import time

import pytest

from ckbuilder.errors import ProblemFileError
from ckbuilder.problem import ProblemDescriptor, SkippedLineWarning, load_problems
from ckbuilder.problem.miopen import read_log

FLAGS = "-n 12 -c 64 -H 19 -W 56 -k 32 -y 3 -x 5 -p 1 -q 2 -u 2 -v 1 -l 1 -j 1"
LAYOUTS = "--in_layout NHWC --fil_layout NHWC --out_layout NHWC"
ARGUMENTS = f"convfp16 {FLAGS} {LAYOUTS} -m conv -g 16 -F 1 -t 1"
TYPED = f"MIOpenDriver {ARGUMENTS}"
LOGGED = f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/{TYPED}"
SEARCH = LOGGED.replace("LogCmd", "LogCmdFind")
OLD = f"miopenConvolutionForward: ./bin/{TYPED.replace(' -F 1', '')}"
PROBLEM = ProblemDescriptor(
    layout="NHWC",
    dtype="fp16",
    batch=12,
    groups=16,
    in_channels=64,
    out_channels=32,
    input_size=(19, 56),
    filter_size=(3, 5),
    padding=(1, 2),
    stride=(2, 1),
)

pytestmark = pytest.mark.filterwarnings("error::ckbuilder.problem.SkippedLineWarning")


def counts(source):
    return [(entry.problem, entry.count) for entry in load_problems(source)]


def read(text):
    entries, skipped = read_log(text.splitlines(keepends=True), "log")
    return [entry.problem for entry in entries], skipped


@pytest.mark.parametrize("dash", "\u2010\u2011\u2012\u2013\u2014\u2015\u2212\uff0d")
def test_typographic_dashes(dash):
    for text in (TYPED.replace("-", dash), TYPED.replace("--", dash), TYPED.replace("--", "-").replace("-", dash)):
        assert counts(text) == [(PROBLEM, 1)]


@pytest.mark.parametrize(
    "text",
    [
        f"\u201c{TYPED.removesuffix(' -t 1')}\u201d",
        f"{TYPED} \u2014 the slow one",
        str(TYPED.split()).replace("'", "\u2019"),
        TYPED.replace(" ", "\xa0"),
        TYPED.replace(" ", "\u202f\u200b"),
        TYPED.replace("-", "\u2060-"),
        TYPED.replace("MIOpenDriver", "\x1b[01;31m\x1b[KMIOpenDriver\x1b[m\x1b[K"),  # As grep colours a match.
        f"{TYPED.replace(' -g 16', '')} -g 16>out.txt",
        json.dumps(TYPED.split(), indent=1).replace('",\n "conv', '", "conv', 1),
    ],
)
def test_quotes_spaces_and_colours(text):
    assert counts(text) == [(PROBLEM, 1)]


@pytest.mark.parametrize("joint", [" ^\r\n", "^\n ", " `\n  ", " \\ \n", " \\\n\n", " \\\n> ", " `\n>> ", "\n", " ^ "])
@pytest.mark.parametrize("flag", ["-n", "-W", "--in_layout", "-F"])
def test_continued_lines(joint, flag):
    assert counts(2 * f"{TYPED}\n".replace(f" {flag} ", f"{joint}{flag} ")) == [(PROBLEM, 2)]


@pytest.mark.parametrize("leader", ["# ", "> ", "// "])
@pytest.mark.parametrize("mark", ["", " \\"])
def test_a_continued_command_in_a_comment_or_a_quotation(leader, mark):
    assert counts(leader + TYPED.replace(" -W", f"{mark}\n{leader}-W")) == [(PROBLEM, 1)]


@pytest.mark.parametrize("line", [TYPED, LOGGED, OLD, ARGUMENTS], ids=["typed", "logged", "old", "nameless"])
def test_a_line_wrapped_at_any_width(line):
    for width in range(60, len(line)):
        assert read("\n".join(textwrap.wrap(line, width, break_on_hyphens=False)) + "\n") == ([PROBLEM], []), width
        problems, skipped = read("".join(f"{line[at : at + width]}\n" for at in range(0, len(line), width)))
        assert problems == [PROBLEM] or (not problems and skipped), width


@pytest.mark.parametrize("line", [LOGGED, OLD], ids=["logged", "old"])
@pytest.mark.parametrize("then", ["", "\n", "Killed\n", "\n2 epochs left\n", "\n{line}\n", "{line}\n"])
def test_a_logged_line_cut_anywhere(line, then):
    for end in range(line.index(" conv") + 5, line.index(" -t") - 1):
        problems, skipped = read(line[:end] + then.format(line=line))
        assert problems == [PROBLEM] * ("line" in then) and skipped, line[:end]


def test_a_logged_line_that_lacks_any_one_flag():
    depth = "--in_d 9 --fil_d 3 --pad_d 1 --conv_stride_d 2 --dilation_d 1 --spatial_dim 3"
    words = f"{FLAGS} {depth} -m conv -g 16 -F 1".split()
    for at in range(0, len(words), 2):
        with pytest.raises(ProblemFileError, match="is missing; MIOpen logs every flag"):
            load_problems(f"[LogCmdConvolution] MIOpenDriver conv {' '.join(words[:at] + words[at + 2 :])} -t 1")


def test_a_cut_last_line_with_no_prefix():
    cut = TYPED[: TYPED.index("-W 56") + 4]
    problems, (reason,) = read(f"{TYPED}\n{cut}")
    assert problems == [PROBLEM] and reason.startswith("line 2: --out_channels is missing; the file ends without")
    assert len(read(f"{TYPED}\n{cut}\n")[0]) == 4  # A person may leave out flags.


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("MIOpenDriver conv failed with status 3", "only mentions the driver"),
        ("Then I tried `MIOpenDriver convfp16`", "only mentions the driver"),
        ("usage: MIOpenDriver conv <flags>", "only mentions the driver"),
        ("MIOpenDriver conv $SHAPE -F 1", "only mentions the driver"),
        ("MIOpenDriver conv -n 2 -c 8 \u2026", "its end is left out"),
        ("MIOpenDriver conv -n 2 -c 8 <truncated>", "its end is left out"),
        ("MIOpenDriver conv -n 2 -c 8 ^", "no line continues it"),
        ("MIOpenDriver conv -n 2 -c 8 \\\n", "no line continues it"),
        ("MIOpenDriver conv -c 8 -n 1,024", "got '024'"),
        ("MIOpenDriver conv -n 2 c 8 H 9", "got 'c'"),
        ("MIOpenDriver conv -n 2 \ufffdc 8", "garbled"),
        ("MIOpenDriver conv -n 2<br>-c 8 -H 9", "other text interrupts"),
        ("12:00:01 MIOpenDriver conv -n 2\n12:00:01 -c 8 -H 9", "wrapped"),
    ],
)
def test_text_that_is_not_a_whole_command(text, reason):
    with pytest.raises(ProblemFileError, match=f"line 1: .*{reason}"):
        load_problems(text)


@pytest.mark.parametrize(
    "other",
    ["make -j 8", "42", "- a bullet", "# -n 4 -c 2", "bnormfp16 -n 2 -c 3", "python run.py conv -n 10", "conv -g 1"],
)
def test_other_lines_leave_a_command_alone(other):
    assert counts(f"{other}\n{TYPED}\n{other}\n") == [(PROBLEM, 1)]


@pytest.mark.parametrize("before", ["", "  3. ", "$DRIVER ", "stem,"])
def test_a_command_without_the_drivers_name(before):
    assert counts(before + ARGUMENTS) == [(PROBLEM, 1)]
    assert counts(f"{TYPED}\n{before}{ARGUMENTS}\n{before}{ARGUMENTS}") == [(PROBLEM, 3)]


def test_a_column_of_numbers_after_a_command_is_passed_over_quickly():
    start = time.process_time()
    assert read(f"{TYPED}\n" + "1\n" * 50_000) == ([PROBLEM], [])
    assert time.process_time() - start < 5


def test_flags_without_a_sub_command_are_reported():
    with pytest.warns(SkippedLineWarning, match="line 2: we can honour the commands"):
        assert counts(f"{TYPED}\n{FLAGS}\n") == [(PROBLEM, 1)]


@pytest.mark.parametrize(
    ("lines", "count"),
    [([SEARCH, LOGGED], 1), ([SEARCH, *3 * [f"{LOGGED} -S 0"]], 3), (2 * [SEARCH, LOGGED], 2), ([SEARCH], 1)],
)
def test_a_search_is_not_counted_beside_its_run(lines, count):
    assert counts("\n".join(lines)) == [(PROBLEM, count)]


COLLECTORS = {
    "docker": json.dumps({"log": f"{LOGGED}\n", "stream": "stderr", "time": "TIME"}),
    "journald": json.dumps({"MESSAGE": LOGGED, "_CMDLINE": TYPED, "__REALTIME_TIMESTAMP": "TIME"}),
    "journald bytes": json.dumps({"MESSAGE": list(f"\x1b[0m{LOGGED}".encode()), "__CURSOR": "TIME"}),
    "kubernetes": f"TIME stderr F {LOGGED}",
    "logfmt": f'level=info msg="{LOGGED}\\n" time=TIME',
    "unknown keys": json.dumps({"record": {"body": f"{LOGGED}\n"}, "at": "TIME"}),
}


def stamped(record, count):
    return "".join(record.replace("TIME", f"2025-03-01T10:00:00.{index:09}Z") + "\n" for index in range(count))


@pytest.mark.parametrize("collector", COLLECTORS)
def test_time_stamps_do_not_make_commands_different(collector, monkeypatch, tmp_path):
    monkeypatch.setattr("ckbuilder.problem.miopen.MAX_PROBLEMS", 1)
    (tmp_path / "log").write_text(stamped(COLLECTORS[collector], 50))
    assert counts(tmp_path / "log") == [(PROBLEM, 50)]


@pytest.mark.parametrize("name", ["container-json.log", "journal.json"])
def test_a_long_json_log(tmp_path, name):
    (tmp_path / name).write_text(stamped(COLLECTORS["docker"], 120_000))
    start = time.process_time()
    assert counts(tmp_path / name) == [(PROBLEM, 120_000)]
    assert time.process_time() - start < 5
