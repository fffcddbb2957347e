"""The shipped data files, and what a user's file does to selection."""

import json
import random
from dataclasses import fields, replace
from pathlib import Path

import pytest

from ckbuilder import ConvolutionBuilder, ProblemFileError, load_problems, parse_problem
from ckbuilder.families.common.coefficients import coefficients_digest, shipped_sections
from ckbuilder.families.tiled.cost import TiledCoefficients
from ckbuilder.targets import parse_target

RELEASED = Path(__file__).parents[1] / "released"
SIZES = {"batch": 8, "in_channels": 64, "out_channels": 64, "input_size": 28, "filter_size": 3}
CONV = parse_problem({"layout": "NHWC", "dtype": "fp16", **SIZES})
GFX942 = parse_target("gfx942")


def costs(target="gfx942"):
    return {each.name: each.cost for each in ConvolutionBuilder(CONV, target).candidates() if not each.refusal}


def scrambled(name):
    """Every coefficient, up to four times larger or smaller."""
    generator, sections = random.Random(0), shipped_sections(parse_target(name)).items()
    return {model: {key: x * 4 ** generator.uniform(-1, 1) for key, x in values.items()} for model, values in sections}


def test_a_users_file_changes_the_costs_of_its_own_architecture_only(install):
    before, other, digest = costs(), costs("gfx1100"), coefficients_digest(GFX942)
    other_digest = coefficients_digest(parse_target("gfx1100"))
    install("gfx942", {"tiled": {"cycles_per_microsecond": TiledCoefficients.of(GFX942).cycles_per_microsecond / 2}})
    # The halo kernels have another section's model.
    doubled = {name: pytest.approx(cost if "Halo" in name else 2 * cost) for name, cost in before.items()}
    assert costs() == costs("gfx942:xnack-") == doubled
    assert coefficients_digest(GFX942) != digest
    assert (costs("gfx1100"), coefficients_digest(parse_target("gfx1100"))) == (other, other_digest)


def test_a_users_file_changes_the_choice(install):
    first = ConvolutionBuilder(CONV, "gfx942").candidates()[0]
    install("gfx942", {"tiled": {"block_cycles": 1e6, "reduction_launch_cycles": 1e7}})
    assert ConvolutionBuilder(CONV, "gfx942").candidates()[0].name != first.name


def test_a_file_of_another_release_opens(install):
    text = json.dumps({"tiled": {"load_latency": 7, "retired": 1.5}, "retired": {"launch_cycles": 1}}, indent=1)
    install("gfx942", text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert TiledCoefficients.calibrated(GFX942) == replace(TiledCoefficients.of(GFX942), load_latency=7)
    assert "retired" not in {each.name for each in fields(TiledCoefficients)}


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "Invalid JSON"),
        (b'{"tiled": {"load_latency": 9', "Invalid JSON"),
        ("{}".encode("utf-16"), "utf-8"),
        (b"[]", "object"),
        ({"tiled": 3}, "tiled"),
        ({"tiled": {"load_latency": "slow"}}, "tiled.load_latency"),
        ({"tiled": {"load_latency": -1}}, "tiled.load_latency"),
        ({"tiled": {"load_latency": float("nan")}}, "tiled.load_latency"),
        ({"tiled": {"cycles_per_microsecond": 0}}, "tiled model fails"),
        ({"tiled": {"overlap_norm": 1e6}}, "tiled model fails"),
    ],
)
def test_a_damaged_file_is_named_with_its_fault(install, contents, cause):
    path = install("gfx942", contents)
    with pytest.raises(ProblemFileError, match=f"{path}: .*{cause}.*delete it"):
        costs()


def assert_winners_survive(lines, problems, install, tmp_path, monkeypatch):
    """Some families list only their cheapest configurations, and a stored winner must stay among them."""
    (tmp_path / "tuning.jsonl").write_text("\n".join(map(json.dumps, lines)))
    monkeypatch.setenv("CKBUILDER_TUNING_FILE", str(tmp_path / "tuning.jsonl"))
    for name in {line["target"] for line in lines}:
        install(name, scrambled(name))
    chosen = {ConvolutionBuilder(problem, name).candidates()[0].name for problem, name in problems}
    assert {line["kernel"] for line in lines} <= chosen


def test_released_winners_survive_any_values(install, tmp_path, monkeypatch):
    lines = [json.loads(line) for line in (RELEASED / "tuning.jsonl").read_text().splitlines()]
    entries = load_problems(RELEASED / "tuning-problems.json")
    problems = [(entry.problem, line["target"]) for entry, line in zip(entries, lines, strict=True)]
    assert_winners_survive(lines, problems, install, tmp_path, monkeypatch)


def test_the_winners_of_an_outside_h100_file_survive_any_values(shared, install, tmp_path, monkeypatch):
    lines = [json.loads(line) for line in (shared / "released/tuning-h100.jsonl").read_text().splitlines()]
    problems = [(entry.problem, "sm_90") for entry in load_problems(shared / "released/tuned-problems.json")]
    assert_winners_survive(lines, problems, install, tmp_path, monkeypatch)
