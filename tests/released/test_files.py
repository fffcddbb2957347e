"""The release's tuning files, bundles, records and problem files still mean what they meant."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest

from ckbuilder import ConvolutionBuilder, load_problems, parse_problem
from ckbuilder.backends import current_device
from ckbuilder.cli import main
from ckbuilder.reference import make_case

HERE = Path(__file__).parent
TUNING_LINES = (HERE / "tuning.jsonl").read_text().splitlines()
BUNDLED = json.loads((HERE / "bundle-gpu.json").read_text())

pytestmark = pytest.mark.filterwarnings("error:the bundle", "error::ckbuilder.problem.SkippedLineWarning")


def contains(today, released):
    """Whether today's value equals the released one, but for keys that were added to its dictionaries."""
    if isinstance(released, dict):
        return all(key in today and contains(today[key], value) for key, value in released.items())
    return today == released


def assert_selected(problem, line):
    first = ConvolutionBuilder(problem, line["target"]).candidates()[0]
    assert (first.family, first.name, first.refusal) == (line["family"], line["kernel"], None)
    assert line["settings"].items() <= first.settings.items()  # Programs read these keys in `configuration`.


@pytest.mark.parametrize("index", range(len(TUNING_LINES)), ids=lambda i: json.loads(TUNING_LINES[i])["family"])
def test_a_stored_winner_is_selected(tuning_file, index):
    tuning_file.write_text(TUNING_LINES[index] + "\n")
    assert_selected(load_problems(HERE / "tuning-problems.json")[index].problem, json.loads(TUNING_LINES[index]))


def test_every_winner_of_an_outside_h100_file_is_selected(shared, tuning_file):
    text = (shared / "released/tuning-h100.jsonl").read_text()
    tuning_file.write_text(text)
    problems = [entry.problem for entry in load_problems(shared / "released/tuned-problems.json")]
    chosen = [ConvolutionBuilder(problem, "sm_90").candidates()[0] for problem in problems]
    for line in map(json.loads, text.splitlines()):
        assert any(each.name == line["kernel"] and contains(each.settings, line["settings"]) for each in chosen), line


@pytest.mark.parametrize("stored", BUNDLED, ids=lambda stored: stored["target"])
def test_a_gpu_bundle_gives_its_kernels(stored):
    instance = ConvolutionBuilder(stored["problem"], stored["target"]).build(bundle=HERE / "bundle-gpu")
    assert instance.source.startswith("// Compiled in")
    assert instance.kernel_names() == stored["kernels"]
    assert contains(instance.configuration, stored["configuration"])
    for today, released in zip(instance.resources, stored["resources"], strict=True):
        assert contains(asdict(today), released)


@pytest.mark.parametrize(("bundled", "has_im2col"), [(BUNDLED[0], False), (BUNDLED[2], True)], ids=["tiled", "im2col"])
def test_a_bundle_keeps_its_launches_and_tensor_maps(bundled, has_im2col):
    """Without a GPU, only the private plan shows these. If it is renamed, follow it here and keep the values."""
    instance = ConvolutionBuilder(bundled["problem"], "sm_90").build(bundle=HERE / "bundle-gpu")
    manifests = [json.loads(path.read_text()) for path in (HERE / "bundle-gpu").glob("*.json")]
    (manifest,) = (each for each in manifests if each["calls"][0]["name"] == bundled["kernels"][0])
    (stored,), (launch,) = manifest["calls"][0]["launches"], instance._expected.plan.launches
    assert (launch.constants.hex(), launch.blocks) == (stored["constants"], stored["blocks"])
    for field in ("entry", "threads", "shared_bytes", "cluster", "overlaps"):
        assert getattr(launch.kernel, field) == manifest["kernels"][stored["kernel"]][field]
    assert any(fields["corners"] for fields, _, _ in stored["maps"]) == has_im2col
    for (tensor_map, *place), (fields, *stored_place) in zip(launch.maps, stored["maps"], strict=True):
        assert place == stored_place
        assert contains(json.loads(json.dumps(asdict(tensor_map), default=lambda element: element.value)), fields)


@pytest.mark.gpu
@pytest.mark.parametrize("stored", BUNDLED, ids=lambda stored: stored["target"])
def test_a_gpu_bundle_runs(stored):
    if current_device().target.arch != stored["target"]:
        pytest.skip(f"needs {stored['target']}")
    problem = parse_problem(stored["problem"])
    instance = ConvolutionBuilder(problem).build(bundle=HERE / "bundle-gpu")
    verdict = make_case(problem, stored["target"]).check(instance)
    assert verdict, verdict.complaint
    assert instance.source.startswith("// Compiled in")


def test_a_benchmark_record_is_reported_whole(capsys):
    head, *rows = map(json.loads, (HERE / "record.jsonl").read_text().splitlines())
    with pytest.raises(SystemExit) as stop:
        main(["report", str(HERE / "record.jsonl"), "--json"])
    reported = json.loads(capsys.readouterr().out)
    assert stop.value.code == 0 and contains(reported, head["machine"])
    for today, row in zip(reported["problems"], rows, strict=True):
        assert contains(today, row)
        assert today["speedup"] == pytest.approx(row["peer"] / row["ours"])


@pytest.mark.parametrize("file", ["all.json", "stem.toml", "miopen.log"])
def test_a_problem_file_gives_the_same_entries(file):
    released = [each for each in json.loads((HERE / "problems.json").read_text()) if each["file"] == file]
    for entry, stored in zip(load_problems(HERE / "problems" / file), released, strict=True):
        assert (entry.name, entry.count, entry.note) == (stored["name"], stored["count"], stored["note"])
        assert contains(entry.problem.model_dump(mode="json"), stored["problem"])
        assert entry.problem == parse_problem(stored["problem"])
