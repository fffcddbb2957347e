"""Programs written against the release keep working: the interface may grow, but never shrink."""

from pathlib import Path

from released import interface

HERE = Path(__file__).parent


def assert_compatible(file, facts):
    released, today = set((HERE / file).read_text().splitlines()), set(facts)
    requirements = {fact for fact in released if " requires " in fact}  # These may be relaxed.
    assert sorted(released - requirements - today) == []
    subjects = {fact.partition(verb)[0] for fact in released for verb in (" exists", " has ", " takes ")}
    added = [fact for fact in today - released if " requires " in fact]
    assert [fact for fact in added if fact.partition(" requires ")[0] in subjects] == []


def test_names_parameters_fields_and_flags(tmp_path):
    assert_compatible("interface.txt", interface.core_facts(tmp_path))


def test_the_pytorch_layer(needs):
    needs("torch")
    assert_compatible("interface-torch.txt", interface.torch_facts())
