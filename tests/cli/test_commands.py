import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ckbuilder
from ckbuilder.cli import main
from ckbuilder.cli.doctor import _trials
from ckbuilder.families import FAMILIES
from ckbuilder.targets import parse_target

SMALL = {
    "name": "[red]small\x1b[2J $x^$",
    "layout": "NHWC",
    "dtype": "fp16",
    "batch": 1,
    "in_channels": 8,
    "out_channels": 16,
    "input_size": 6,
    "filter_size": 3,
}
IMPOSSIBLE = {**SMALL, "name": "impossible", "gemm": "wmma"}


@pytest.fixture
def command(capsys, tmp_path):
    def command(*words, problems=None):
        if problems:
            (tmp_path / "problems.json").write_text(json.dumps(problems))
            words = (*words, str(tmp_path / "problems.json"), "--target", "host")
        with pytest.raises(SystemExit) as ended:
            main(words)
        out, err = capsys.readouterr()
        assert "\x1b" not in out + err
        return ended.value.code, out, err

    return command


def test_list_explains_and_keeps_names_as_text(command):
    status, out, _ = command("list", "--gemm", "dl", problems=[SMALL])
    assert status == 0
    assert r"[red]small\x1b[2J" in out
    assert "chosen    DeviceGroupedConvFwdDlMultipleD_NHWC_KYXC_NHWK<" in out
    assert "refused   GroupedConvFwdMultipleABD_Xdl_CShuffle" in out


def test_list_needs_no_hardware(command):
    status, out, _ = command("list", "MIOpenDriver convfp16 -c 64 -k 64", "--target", "gfx942", "--json")
    assert status == 0
    assert [bool(each["kernels"]) for each in json.loads(out)["problems"]] == [True] * 3


def test_verbose_list_compiles(command):
    status, out, _ = command("list", "--verbose", "--json", problems=[SMALL, IMPOSSIBLE])
    small, impossible = json.loads(out)["problems"]
    assert status == 1
    assert len(small["resources"]) == len(small["kernels"])
    assert "wmma" in impossible["failure"].lower()


def test_run_goes_on_after_a_failure(command):
    status, out, err = command("run", problems=[IMPOSSIBLE, SMALL, {**SMALL, "batch": None}])
    assert status == 1
    assert "1 of 3 correct" in out
    assert "impossible (forward)" in err and "missing batch" in err


def test_a_failure_that_problems_share_is_told_once(command):
    status, out, err = command("run", problems=[IMPOSSIBLE, {**IMPOSSIBLE, "name": "other"}])
    assert (status, out.count("FAILED"), err.count("no kernel fits")) == (1, 2, 1)
    assert "impossible (forward) and 1 more" in err


def test_skipped_lines_are_told_and_brackets_in_a_filter_are_text(command, tmp_path):
    log = tmp_path / "[a].log"
    log.write_text("MIOpenDriver convbfp8\nMIOpenDriver conv -F 1\n")
    status, out, err = command("list", str(log), "--filter", "[a]:?")
    assert status == 0 and "[a]:2/forward" in out
    assert err.startswith("warning: ") and "skipped line 1" in err


def test_verbose_list_shows_the_choice_without_its_compiler(command, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    status, out, _ = command("list", "--verbose", problems=[SMALL])
    assert status == 1 and "needs a C++ compiler" in out and "chosen" in out


def test_bench(command):
    status, out, _ = command("bench", "--json", "--open-sizes", problems=[IMPOSSIBLE, SMALL])
    report = json.loads(out)
    row = report["problems"][1]
    assert status == 1
    assert not row["failure"]
    assert 0 < row["floor"] < row["ours"]
    assert report["summaries"][0]["speedup"] == pytest.approx(row["peer"] / row["ours"])
    assert report["summaries"][0]["open_speedup"] == pytest.approx(row["peer"] / row["open_sizes"])


def test_bench_plots(command, tmp_path, needs):
    needs("matplotlib")
    status, out, _ = command("bench", "--plot", str(tmp_path / "plot.png"), problems=[SMALL])
    assert status == 0 and "geometric means" in out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.full
def test_a_record_resumes_and_is_reported(command, tmp_path):
    record = tmp_path / "record.jsonl"
    words = ("bench", "--fused", "--record", str(record), "--json")
    assert command(*words, problems=[SMALL])[0] == 0
    first = record.read_text()
    record.write_text(first + '{"name":"torn')
    status, out, _ = command(*words, problems=[SMALL, {**SMALL, "name": "second"}])
    assert status == 0 and record.read_text().startswith(first) and record.read_text().count("\n") == 3
    measured, reported = json.loads(out), json.loads(command("report", str(record), "--json")[1])
    assert [(row["set"], row["note"]) for row in reported["problems"]] == [("problems+fused", "")] * 2
    assert reported["summaries"][0]["speedup"] == pytest.approx(measured["summaries"][0]["speedup"], rel=1e-3)


def test_a_record_of_version_1_is_reported(command, tmp_path):
    record = Path(__file__).parents[1] / "released/record.jsonl"
    status, out, _ = command("report", str(record), "--layers")
    assert status == 0 and "sweep, seed 0" in out
    shutil.copy(__file__, tmp_path / "other")
    assert "line 1: expected" in command("bench", "moe", "--record", str(tmp_path / "other"))[2]
    assert (tmp_path / "other").read_text() == Path(__file__).read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "resnet5"], "did you mean 'resnet50'"),
        (["list", "moe", "--target", "gfx1"], "target: expected one of"),
        (["bench", "moe", "--filter", "nothing"], "no name holds"),
        (["bench", "moe+fp61"], "unknown option"),
        (["bench"], "got neither"),
        (["run", "./bin/MIOpenDriver", "convfp16", "-n", "2"], "put it in single quotes"),
        (["list", "."], "this is a folder"),
        (["bench", "moe", "--plot", "picture.bmp"], "plot: expected"),
    ],
)
def test_mistakes_get_a_message(command, words, message):
    status, out, err = command(*words)
    assert (status, out) == (2, "")
    assert message in err


def test_cache(command, tmp_path, monkeypatch):
    monkeypatch.setenv("CKBUILDER_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "cache/kernels").mkdir(parents=True)
    (tmp_path / "cache/kernels/one.ckb").write_bytes(b"12345")
    assert json.loads(command("cache", "--json")[1])["bytes"] == 5
    assert "0 kernels" in command("cache", "clear")[1]


def test_version(command):
    assert command("--version") == (0, f"ckbuilder {ckbuilder.__version__}\n", "")


def test_module_entry_point():
    done = subprocess.run([sys.executable, "-m", "ckbuilder", "schema"], capture_output=True, check=True)
    assert "ProblemDescriptor" in json.loads(done.stdout)["$defs"]


def test_doctor_names_a_missing_compiler(command, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    status, out, _ = command("doctor", "--target", "host")
    assert status == 1
    assert "C++ compiler: FAILED" in out


def test_doctor_has_a_problem_for_every_family():
    tried = {candidate.family for _, candidate in _trials(parse_target("sm_90"))}
    assert tried == {family.name for family in FAMILIES}


@pytest.mark.full
def test_doctor_checks_the_async_pipeline_of_gfx950(command):
    status, out, _ = command("doctor", "--json", "--target", "host:gfx950")
    checks = json.loads(out)["checks"]
    kernels = [each["kernel"] for each in checks if "pipeline" in each["problem"].get("implementation", {})]
    assert status == 0
    assert [sum(f"async, {how}" in each for each in kernels) for how in ("intrawave", "interwave")] == [6, 3]


@pytest.mark.full
def test_doctor_checks_the_families(command):
    status, out, _ = command("doctor", "--json")
    assert status == 0
    assert {"DeviceGroupedGemm_Xdl", "DeviceColumnToImage"} < {each["family"] for each in json.loads(out)["checks"]}
