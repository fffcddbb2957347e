"""`ckbuilder survey`: one file, whatever its steps do, with nothing of its owner's in it."""

import getpass
import json
import platform
import sys
from importlib import import_module

import pytest

from ckbuilder.cli import main
from ckbuilder.cli.bench import _read_set
from ckbuilder.cli.options import Variation
from ckbuilder.cli.redaction import Redactor

COMMAND = import_module("ckbuilder.cli.survey")
UNFOLD = {"op": "image_to_column", "layout": "NCHW", "dtype": "fp32", "batch": 1, "channels": 8, "filter_size": 3}

# In place of the commands: `doctor` crashes, `bench` hangs in the middle of a row, and `calibrate` succeeds.
UNRULY = """
import os, signal, sys, time
name, *words = sys.argv[1:]
if name == "doctor":
    print("cache:", os.getcwd(), flush=True)
    print("Memory access fault", file=sys.stderr, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
elif name == "bench":
    with open(words[words.index("--record") + 1], "w") as file:
        file.write('{"ours":1.5,"note":"no /data/secret/x"}\\n{"ours":')
    time.sleep(600)
else:
    with open(words[words.index("--out") + 1], "w") as file:
        file.write('{\\n "tiled": {"launch": 2}\\n}\\n')
"""


@pytest.fixture
def survey(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def survey_(*words):
        with pytest.raises(SystemExit) as ended:
            main(["survey", *words])
        return ended.value.code, capsys.readouterr().err

    return survey_


def steps_in(folder):
    return json.loads((folder / "ckbuilder-survey.json").read_text())["steps"]


def test_a_crash_and_a_hang_are_recorded_and_stop_nothing_else(survey, tmp_path, monkeypatch):
    monkeypatch.setattr(COMMAND, "_PROGRAM", (sys.executable, "-c", UNRULY))
    monkeypatch.setattr(COMMAND, "_HUNG_MINUTES", 0.05)
    assert survey()[0] == 1
    assert [path.name for path in tmp_path.iterdir()] == ["ckbuilder-survey.json"]
    doctor, bench, calibrate = steps_in(tmp_path).values()
    assert doctor["failure"].startswith("ended by signal 9")
    assert (doctor["output"], doctor["errors"]) == (["cache: <path>"], ["Memory access fault"])
    assert (bench["failure"], bench["record"]) == ("stopped after 0.05 minutes", [{"ours": 1.5, "note": "no <path>"}])
    assert (calibrate["failure"], calibrate["coefficients"]) == ("", [{"tiled": {"launch": 2}}])


def test_without_a_gpu_or_a_compiler_the_file_says_so(survey, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(tmp_path / "secret/c++"))
    assert survey("--target", "host")[0] == 1
    doctor, *others = steps_in(tmp_path).values()
    assert doctor["failure"] == "exit status 1"
    assert "target: host" in doctor["output"]
    assert any(line.startswith("C++ compiler: FAILED") for line in doctor["output"])
    assert ["need a GPU" in step["failure"] for step in others] == [True, True]
    assert "secret" not in json.dumps(doctor)


def test_the_default_problems_are_not_timed_if_doctor_falls_back_to_the_host(survey, tmp_path, monkeypatch):
    monkeypatch.setattr(COMMAND, "_PROGRAM", (sys.executable, "-c", "print('target: host')"))
    assert survey()[0] == 1
    assert ["need a GPU" in step["failure"] for step in steps_in(tmp_path).values()] == [False, True, True]


def test_the_default_benchmark_has_as_many_layers_as_the_manual_says():
    changes = Variation().changes | {"fused": False}
    assert sum(len(_read_set(source, changes)) for source in COMMAND._BENCHMARK) == 97


@pytest.mark.full
def test_the_real_steps_leave_what_report_and_calibrate_read(survey, tmp_path, needs, empty_cache):
    needs("torch")
    needs("scipy")
    (tmp_path / "problems.json").write_text(json.dumps([UNFOLD | {"input_size": 8}]))
    assert survey("problems.json", "--target", "host") == (0, "")
    steps = steps_in(tmp_path)
    assert steps["doctor"]["output"][-1].endswith("correct on host")
    assert all(steps["bench"]["record"][1][time] > 0 for time in ("ours", "peer"))
    assert "gather" in steps["calibrate"]["coefficients"][0]
    assert not (empty_cache.parent / "coefficients").exists()
    assert not any(folder in json.dumps(steps) for folder in (str(tmp_path), sys.prefix))

    for step, part, words in (("bench", "record", ["report"]), ("calibrate", "timings", ["calibrate", "--minutes=0"])):
        (tmp_path / part).write_text("".join(json.dumps(line) + "\n" for line in steps[step][part]))
        with pytest.raises(SystemExit) as ended:
            main([*words, part if step == "bench" else f"--timings={part}"])
        assert ended.value.code == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--minutes", "0"], "minutes: expected"),
        (["--target", "gfx1"], "gfx1"),
        (["absent.json"], "absent.json"),
        (["--out", "earlier.json"], "expected a new file"),
        (["--out", "absent/survey.json"], "a folder that exists"),
    ],
)
def test_bad_arguments_are_refused_before_any_step(survey, tmp_path, words, message):
    (tmp_path / "earlier.json").write_text("kept")
    status, err = survey(*words)
    assert status == 2
    assert message in err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"earlier.json": "kept"}


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("with /opt/acme/rocm/lib/libhiprtc.so.6.3.4-a1, release", "with <path>/libhiprtc.so.6.3.4-a1, release"),
        ("cannot read '/home/Ada King/plans/a.json': gone", "cannot read '<path>': gone"),
        ("-I/home/Ada King/src -L/acme/lib", "-I<path> <path>"),
        ("/tmp/comgr-1/include/gemm.hpp:12: error", "<path>/gemm.hpp:12: error"),
        ("see ~/work/log and ../work/log", "see <path> and <path>"),
        ("ada@node7.acme.example, on node7", "<name>@<name>, on <name>"),
        ("mixtral_t64/up", "mixtral_t64/up"),
        ("copy 5.3 TB/s on a Radeon adapter; (a + b)/c / 2", "copy 5.3 TB/s on a Radeon adapter; (a + b)/c / 2"),
    ],
)
def test_redaction(monkeypatch, text, redacted):
    monkeypatch.setenv("HOME", "/home/Ada King")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(platform, "node", lambda: "node7.acme.example")
    assert Redactor([])({"lines": [text, 1.5]}) == {"lines": [redacted, 1.5]}
