"""The benchmark of whole models, on a tiny one."""

import json
import sys
from types import SimpleNamespace

import pytest
import typer
from torch import nn
from typer.testing import CliRunner

from ckbuilder.bench.models import main


@pytest.fixture
def bench(monkeypatch):
    def create_model(name):
        if name != "tiny":
            raise RuntimeError(f"Unknown model ({name})")
        return nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())

    monkeypatch.setitem(sys.modules, "timm", SimpleNamespace(create_model=create_model))
    app = typer.Typer()
    app.command()(main)
    return lambda line: CliRunner().invoke(app, f"--library timm --batch 2 --size 6 --steps 1 {line}")


def test_rows(bench, launches):
    result = bench("tiny --format channels_last --json")
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(row["step"], row["mode"]) for row in rows] == [("training", "eager"), ("inference", "eager")]
    assert all(row["stock_ms"] > 0 < row["ours_host_ms"] <= row["ours_ms"] and row["difference"] < 0.02 for row in rows)
    assert {(each.dtype, each.direction, bool(each.epilogue)) for each in launches} == {
        ("bf16", "forward", False),
        ("bf16", "backward_weight", False),
        ("bf16", "forward", True),
    }


@pytest.mark.full
def test_a_compiled_table(bench):
    lines = bench("tiny --format contiguous --mode compiled").stdout.splitlines()
    assert [line.split()[2:4] for line in lines[2:]] == [["training", "compiled"], ["inference", "compiled"]]


def test_an_unknown_model_is_refused_before_any_timing(bench, launches):
    result = bench("tiny huge")
    assert (result.exit_code, launches) == (2, [])
    assert "cannot make 'huge'" in result.output
