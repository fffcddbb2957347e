"""The examples run, and so does the Python in the README and the manual."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted(path for path in (ROOT / "examples").glob("*.py") if path.name != "arrays.py")
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")])
_NEEDS_GPU = re.compile(r"""\bcupy\b|\.cuda\b|["']cuda["':]""")


def blocks(page):
    """Each after as many blank lines as precede it, so that a traceback has the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    found = re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, match.start(1)) + match[1] for match in found]


def pages():
    for page in PAGES:
        on_host = [block for block in blocks(page) if not _NEEDS_GPU.search(block)]
        if on_host:
            yield pytest.param(page, on_host, id=page.name)
        if on_host != blocks(page):
            yield pytest.param(page, blocks(page), id=f"{page.name} on a GPU", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("page", "sources"), list(pages()))
def test_a_pages_python_runs_from_top_to_bottom(page, sources, needs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    if page.name == "README.md":  # Its example takes the reader's own arrays.
        cupy = pytest.importorskip("cupy")
        shapes = {"x": (2, 8, 8, 16), "w": (32, 3, 3, 16), "b": (32,)}
        namespace |= {name: cupy.ones(shape, cupy.float16) for name, shape in shapes.items()}
    for source in sources:
        for tool in re.findall(r"^(?:import|from) (?:ckbuilder\.)?(torch|dask|matplotlib)\b", source, re.MULTILINE):
            needs(tool)
        exec(compile(source, str(page), "exec"), namespace)


@pytest.mark.parametrize("place", ["anywhere", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("script", EXAMPLES, ids=lambda path: path.name)
def test_an_example_checks_its_result(script, place, monkeypatch, capsys):
    monkeypatch.syspath_prepend(script.parent)
    runpy.run_path(str(script), run_name="__main__")
    printed = capsys.readouterr().out
    assert "from float64" in printed or "exact" in printed
    assert place != "gpu" or "on host" not in printed
