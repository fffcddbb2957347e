"""The manual's command lines and problem files are valid. Most would take minutes to run, or a GPU."""

import re
import shlex
from pathlib import Path

import pytest
from typer.main import get_command

from ckbuilder import load_problems
from ckbuilder.bench.experts import expert_layers
from ckbuilder.cli import app

ROOT = Path(__file__).parents[2]
MANUAL = "".join(page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))])


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", MANUAL, re.DOTALL | re.MULTILINE)


def test_command_lines_parse_and_name_real_workloads(subtests):
    commands, lines = get_command(app).commands, "".join(blocks("sh")).replace("\\\n", "").splitlines()
    documented = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("ckbuilder ")]
    assert {name for name, *_ in documented} >= {"list", "run", "bench", "tune", "compile", "doctor"}
    for name, *words in documented:
        with subtests.test(" ".join([name, *words])):
            given = commands[name].make_context(name, words).params
            for source in filter(None, [given.get("source"), *(given.get("sources") or ())]):
                assert expert_layers(source) or load_problems(source.partition("+")[0])


@pytest.mark.parametrize("text", blocks("toml"), ids=lambda text: text.splitlines()[1])
def test_a_problem_file_loads(text, tmp_path):
    (tmp_path / "problems.toml").write_text(text)
    assert load_problems(tmp_path / "problems.toml")
