"""`ckbuilder calibrate`, from the choice of problems to the file that builds read."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from itertools import islice

import pytest

from ckbuilder import ConvolutionBuilder, DeviceError, parse_problem
from ckbuilder.calibration import measuring, sampling
from ckbuilder.cli import main
from ckbuilder.families import FAMILIES
from ckbuilder.families.common.coefficients import shipped_sections, user_file
from ckbuilder.targets import HOST, parse_target
from ckbuilder.tuning import trials

SMALL = {"layout": "NHWC", "dtype": "fp16", "batch": 1, "in_channels": 16, "out_channels": 24, "filter_size": 3}
UNFOLD = {"op": "image_to_column", "layout": "NHWC", "dtype": "fp16", "batch": 1, "channels": 8, "filter_size": 3}
COMMAND = import_module("ckbuilder.cli.calibrate")


@pytest.fixture
def calibrate(capsys, tmp_path, monkeypatch, needs, empty_cache):
    needs("scipy")
    monkeypatch.chdir(tmp_path)

    def calibrate(*words, problems=None):
        if problems:
            (tmp_path / "problems.json").write_text(json.dumps(problems))
            words = ("problems.json", "--target", "host", *words)
        with pytest.raises(SystemExit) as ended:
            main(["calibrate", *words])
        return ended.value.code, *capsys.readouterr()

    return calibrate


@pytest.fixture
def timed(monkeypatch):
    """Nothing is compiled, and each candidate takes twice its estimate. It lists the problems that were timed."""
    problems = []

    def time_candidates(bound, arguments, target, device, candidates):
        problems.append(bound.work.problem)
        return {index: 2 * each.cost for index, each in enumerate(candidates)}, {}

    monkeypatch.setattr(COMMAND, "processes", ThreadPoolExecutor)
    monkeypatch.setattr(measuring, "_compile", lambda *_: None)
    monkeypatch.setattr(measuring, "time_candidates", time_candidates)
    return problems


def sized(*sizes):
    return [SMALL | {"input_size": size} for size in sizes]


def timings_file():
    return user_file(HOST).with_suffix(".timings.jsonl")


def test_it_times_real_kernels_and_builds_use_the_result(calibrate, monkeypatch):
    monkeypatch.setattr(trials, "MAX_TRIALS", 1)  # Each costs a compilation.
    monkeypatch.setattr(sampling, "_RANDOM_CANDIDATES", 1)
    problems = [*sized(8), UNFOLD | {"input_size": 8}]
    shipped = ConvolutionBuilder(problems[0], "host").candidates()[0]

    status, out, err = calibrate("--json", problems=problems)
    assert (status, err) == (0, "")
    lines = [json.loads(line) for line in timings_file().read_text().splitlines()]
    assert [parse_problem(line["problem"]) for line in lines] == list(map(parse_problem, problems))
    counts = {each["model"]: each["timings"] for each in json.loads(out)["models"]}
    assert counts == {"tiled": len(lines[0]["timings"]), "gather": 1, "all": len(lines[0]["timings"]) + 1}

    written = json.loads(user_file(HOST).read_text())
    assert {x: y.keys() for x, y in written.items()} == {x: y.keys() for x, y in shipped_sections(HOST).items()}
    # The CPU is far slower than the GPU that the shipped values describe.
    assert ConvolutionBuilder(problems[0], "host").candidates()[0].cost > 3 * shipped.cost


def test_a_stopped_run_resumes(calibrate, timed):
    problems = sized(6, 7, 8)
    assert calibrate("--minutes", "1e-9", problems=problems)[0] == 0
    assert len(timed) == 1
    with timings_file().open("ab") as file:
        file.write(timings_file().read_bytes()[:300])  # A killed writer's last line.

    status, _, err = calibrate(problems=problems)
    assert status == 0 and "skipped lines that are damaged or of a later version: [2]" in err
    assert timed == list(map(parse_problem, problems))
    calibrate(problems=problems)
    assert len(timed) == 3


def test_a_run_that_was_killed_in_its_first_line_resumes(calibrate, timed):
    calibrate(problems=sized(6))
    timings_file().write_bytes(timings_file().read_bytes()[:40])
    assert calibrate(problems=sized(6))[0] == 0 and len(timed) == 2


def test_fitting_another_devices_timings_needs_no_gpu(calibrate, timed, tmp_path):
    problem = parse_problem(SMALL | {"input_size": 56})
    best = ConvolutionBuilder(problem, "gfx942").candidates()[0]
    timing = {"family": best.family, "settings": best.settings, "microseconds": 4 * best.cost}
    retired = timing | {"settings": {"tile_m": 7}}
    line = {"version": 1, "target": "gfx942", "units": 304, "problem": SMALL | {"input_size": 56}}
    (tmp_path / "theirs.jsonl").write_text(json.dumps(line | {"timings": [timing, retired]}))

    status, out, err = calibrate("--minutes", "0", "--timings", "theirs.jsonl", "--out", "gfx942.json")
    assert status == 0 and "left out 1 timings" in err and not timed
    gfx942 = parse_target("gfx942")
    assert f"copy it to {user_file(gfx942)}" in out and not user_file(gfx942).exists()
    clock = json.loads((tmp_path / "gfx942.json").read_text())["tiled"]["cycles_per_microsecond"]
    assert clock == pytest.approx(shipped_sections(gfx942)["tiled"]["cycles_per_microsecond"] / 4)

    for words in (["--minutes", "0", "--target", "sm_90"], ["problems.json", "--target", "host"]):
        (tmp_path / "problems.json").write_text(json.dumps(sized(6)))
        status, _, err = calibrate("--timings", "theirs.jsonl", *words)
        assert status == 2 and "has timings of gfx942" in err


def test_a_fault_that_takes_the_gpu_is_not_met_twice(calibrate, timed, monkeypatch):
    def fault(*_):
        raise RuntimeError("an illegal memory access")

    def unusable(*_):
        raise DeviceError("the GPU is unusable")

    with monkeypatch.context() as faulty:
        faulty.setattr(measuring, "time_candidates", fault)
        faulty.setattr(COMMAND, "check_usable", unusable)
        status, _, err = calibrate(problems=sized(6, 7))
    assert status == 2 and "illegal memory access" in err and "again" in err
    assert calibrate(problems=sized(6, 7))[0] == 0
    assert timed == [parse_problem(*sized(7))]


def test_without_a_compiler_it_stops_early_and_records_nothing(calibrate, monkeypatch):
    monkeypatch.setattr(COMMAND, "processes", ThreadPoolExecutor)
    monkeypatch.setenv("CXX", "no-such-compiler")
    status, _, err = calibrate(problems=sized(*range(6, 16)))
    assert status == 2 and "no-such-compiler" in err and "5 problems in a row" in err
    assert timings_file().read_bytes() == b"" and not user_file(HOST).exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--minutes", "-1"], "minutes: expected 0 to"),
        (["--minutes", "nan"], "minutes: expected 0 to"),
        (["--minutes", "0", "--target", "host"], "has none to fit"),
        (["--minutes", "0", "small.json"], "takes no PROBLEMS"),
        (["--target", "host"], "the default problems need a GPU"),
        (["small.json", "--target", "host", "--timings", "small.json"], "expected what `ckbuilder calibrate` writes"),
        (["small.json", "--target", "host", "--timings", "small.json/t"], "cannot write the timings"),
        (["small.json", "--target", "host", "--timings", "."], "cannot read the timings"),
        (["small.json", "--target", "host", "--out", "no/such/folder.json"], "out: expected"),
        (["small.json", "--target", "host", "--timings", "t", "--out", "t"], "out: expected"),
        (["small.json", "open.json", "--target", "host"], "input_size"),
    ],
)
def test_bad_input_is_refused_before_anything_is_timed(calibrate, timed, tmp_path, words, cause):
    files = {"small.json": json.dumps(sized(6)), "open.json": json.dumps(SMALL)}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    status, _, err = calibrate(*words)
    assert status == 2 and cause in err and not timed
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


@pytest.mark.parametrize("name", ["sm_90", "gfx942"])
@pytest.mark.full
def test_the_first_samples_reach_every_family_and_the_rest_share_the_time(name, empty_cache):
    target, problems = parse_target(name), sampling.default_problems()
    usable = {family.name for family in FAMILIES if target.has_wgmma or "Wgmma" not in family.name}
    usable -= {"DeviceExpertStep"}  # It has one configuration, so there is nothing to fit.
    first = list(islice(sampling.samples(problems, target, (), sampling.MAX_MICROSECONDS), len(usable)))
    assert {each.family for sample in first for each in sample.candidates} == usable
    assert len({sample.problem for sample in first}) == len(first)

    models = shipped_sections(target)
    everything = [family.name for family in FAMILIES]
    later = islice(sampling.samples(problems, target, everything, sampling.MAX_MICROSECONDS), 3 * len(models))
    assert Counter(sampling.model_of(sample.candidates[0]) for sample in later) == dict.fromkeys(models, 3)
