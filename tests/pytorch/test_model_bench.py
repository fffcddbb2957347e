"""The benchmark of whole models, on a tiny one."""

import json
import re
import sys
from types import SimpleNamespace

import pytest
import torch
import typer
from torch import nn
from typer.testing import CliRunner

from ckbuilder.bench.models import main
from ckbuilder.bench.workloads import JOBS, STREAMS, Workload, trainer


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


def tiny_stream():
    model = nn.Conv1d(4, 4, 1)
    return Workload(model, torch.no_grad()(lambda length: model(torch.randn(1, 4, length))), [40, 56, 48])


def tiny_training():
    model = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.Dropout(), nn.Flatten())
    return Workload(model, trainer(model, model, torch.randn(2, 4, 8)))


@pytest.mark.full
def test_a_stream(bench, monkeypatch):
    monkeypatch.setitem(STREAMS, "tiny", tiny_stream)
    row = json.loads(bench("--stream tiny --json").stdout)
    assert (row["model"], row["step"], row["calls"]) == ("tiny", "stream", 3)
    assert 1 <= row["kernels"] <= 3 and row["difference"] < 1e-5
    assert all(3 * row[f"{who}_mean_ms"] > row[f"{who}_median_ms"] > 0 for who in ("stock", "ours"))


@pytest.mark.full
def test_a_stream_under_enable_starts_from_an_empty_cache(bench, monkeypatch):
    monkeypatch.setitem(STREAMS, "tiny", tiny_stream)
    row = json.loads(bench("--stream tiny --enable --json").stdout)
    assert row["setup"] == "enable" and row["difference"] < 1e-5
    assert row["ours_worst_ms"] >= row["ours_first_ms"] > 0


@pytest.mark.full
def test_a_cold_start(bench, monkeypatch):
    monkeypatch.setitem(JOBS, "tiny", tiny_training)
    line = bench("--cold tiny").stdout.splitlines()[1]
    stock, ahead, first, more, kernels, difference = map(float, re.findall(r"[-+]?\d[\d.e+-]*", line))
    assert more == pytest.approx(ahead + first - stock, abs=0.021)
    assert ahead > first and kernels >= 2 and difference < 0.02


@pytest.mark.full
def test_a_job(bench, monkeypatch):
    monkeypatch.setitem(JOBS, "tiny", tiny_training)
    row = json.loads(bench("--job tiny --fuse --json").stdout)
    assert (row["step"], row["fuse"]) == ("job", True)
    assert min(row["stock_ms"], row["compiled_ms"], row["ours_ms"]) > 0
    assert row["kernels"] >= 6 and row["difference"] < 0.02


def test_the_u_net_gives_each_voxel_three_logits():
    with torch.device("meta"):
        assert JOBS["unet3d_training"]().model(torch.empty(2, 1, 96, 96, 96)).shape == (2, 3, 96, 96, 96)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("--cold huge", "got 'huge'"),
        ("--job sd_vae --enable --fuse", "no --fuse"),
        ("tiny --stream hifigan_stream", "got both"),
    ],
)
def test_a_wrong_stream_or_cold_start_is_refused(bench, line, reason):
    result = bench(line)
    assert result.exit_code == 2 and reason in " ".join(result.output.replace("│", "").split())


def test_an_unknown_model_is_refused_before_any_timing(bench, launches):
    result = bench("tiny huge")
    assert (result.exit_code, launches) == (2, [])
    assert "cannot make 'huge'" in result.output
