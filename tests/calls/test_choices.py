"""The choice for a declared problem is kept on disk, and is never another than selection would make."""

import pytest

from ckbuilder import GroupedGemmDescriptor, ProblemDescriptor, selection
from ckbuilder.backends import cache_info, clear_cache
from ckbuilder.binding import bind
from ckbuilder.selection import plan_cache
from ckbuilder.targets import parse_target
from ckbuilder.tuning.declared import dense_arguments

SIZES = {"batch": 8, "in_channels": 64, "out_channels": 64, "input_size": 28, "filter_size": 3}
CONV = ProblemDescriptor(layout="NHWC", dtype="fp16", **SIZES)
LISTS = GroupedGemmDescriptor(layout="RCR", dtype="bf16", sizes=[(5, 64, 32), (70, 16, 8)])


@pytest.fixture
def selections(tmp_path, monkeypatch):
    monkeypatch.setenv("CKBUILDER_CACHE_DIR", str(tmp_path))
    made = []
    monkeypatch.setattr(plan_cache, "choose", lambda *given: made.append(given) or selection.choose(*given))
    return made


def assert_right_choice(problem, name="sm_90"):
    target = parse_target(name)
    arguments = dense_arguments(problem, target, "list")
    bound = bind(problem, target.fp8, arguments)
    got, expected = plan_cache.cached_choice(bound, arguments, target, None), selection.choose(bound, target)
    assert (got.names, got.candidate.settings) == (expected.names, expected.candidate.settings)
    assert got.plan.launches == expected.plan.launches
    assert (got.plan.workspace_bytes, str(got.plan.table)) == (expected.plan.workspace_bytes, str(expected.plan.table))


def test_each_problem_and_target_is_selected_for_once(selections):
    for problem in 2 * [CONV, CONV.model_copy(update={"direction": "backward_weight"}), LISTS]:
        assert_right_choice(problem)
        assert_right_choice(problem, "gfx942")
    assert len(selections) == 6
    assert cache_info().entries == 0 < cache_info().bytes
    clear_cache()
    assert cache_info().bytes == 0


def test_a_damaged_choice_or_another_release_selects_again(selections, tmp_path, monkeypatch):
    assert_right_choice(CONV)
    (entry,) = (tmp_path / "kernels").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert_right_choice(CONV)
    monkeypatch.setattr(plan_cache, "_RELEASE", b"the next")
    assert_right_choice(CONV)
    assert len(selections) == 3
