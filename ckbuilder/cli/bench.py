"""`ckbuilder bench`."""

import platform
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

from ckbuilder.bench import Row, benchmark, select, vary
from ckbuilder.bench.experts import ExpertLayer, benchmark_experts, expert_layers
from ckbuilder.bench.layer import peer_arrays, resolve
from ckbuilder.bench.plot import check_plot
from ckbuilder.bench.record import Record
from ckbuilder.bench.rows import SWEEP
from ckbuilder.bench.suite import processes
from ckbuilder.bench.sweep import sweep
from ckbuilder.cli import options
from ckbuilder.cli.output import with_progress
from ckbuilder.cli.report import present
from ckbuilder.errors import ArgumentError
from ckbuilder.problem import Entry, load_problems
from ckbuilder.problem.files import bundled_names
from ckbuilder.problem.spelling import quote, suggest
from ckbuilder.selection.winners import tuning_file
from ckbuilder.targets import Target

_SUFFIXES: dict[str, dict[str, Any]] = {
    "channels-first": {"channels_first": True},
    "fused": {"fused": True},
    "portable": {"portable": True},
    "tf32": {"dtype": "fp32", "precision": "tf32"},
    "fast-sums": {"dtype": "fp8", "precision": "fast_sums"},
    "dl": {"gemm": "dl"},
    **{name: {"dtype": name} for name in ("fp32", "fp16", "bf16", "fp8", "int8")},
    **{name: {"direction": name} for name in ("forward", "backward_data", "backward_weight", "all")},
}


def bench(
    variation: options.Variation,
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PROBLEMS...",
            help="Files, MIOpenDriver lines or bundled names. A bundled name may carry options of its own, "
            "as in resnet50+fp16+channels-first. `experts` is whole expert layers.",
        ),
    ] = None,
    target: options.TargetName = None,
    as_json: options.AsJson = False,
    fused: Annotated[bool, typer.Option("--fused", help="Run forward with relu(acc + bias + residual).")] = False,
    count: Annotated[int, typer.Option("--sweep", min=0, max=10_000, help="Add this many random problems.")] = 0,
    seed: Annotated[int, typer.Option(help="The sweep's seed.")] = 0,
    path: Annotated[
        Path | None, typer.Option("--record", help="Add each row to this JSON-lines file, and skip those that it has.")
    ] = None,
    picture: options.Plot = None,
    open_sizes: Annotated[
        bool, typer.Option("--open-sizes", help="Also time each problem with its batch and image left open.")
    ] = False,
) -> None:
    """Time each problem beside PyTorch and the hardware's floor."""
    changes = variation.changes | {"fused": fused}
    of_experts = {source: found for source in sources or () if (found := expert_layers(source))}
    layers = [layer for source in sources or () if source not in of_experts for layer in _read_set(source, changes)]
    layers += [(f"{SWEEP}{seed}", entry) for entry in sweep(count, seed)]
    if not layers and not of_experts:
        raise ArgumentError("expected PROBLEMS or --sweep N; got neither")
    every_expert_layer = [layer for found in of_experts.values() for layer in found]
    named: list[Entry | ExpertLayer] = [*(entry for _, entry in layers), *every_expert_layer]
    names = {each.name for each in select(named, variation.patterns or [])}
    entries = {Row.of(entry, name).key: entry for name, entry in layers if entry.name in names}
    experts = {layer.row.key: layer for layer in every_expert_layer if layer.name in names}
    if picture:
        check_plot(picture)
    record = Record(path) if path else None
    rows = dict(record.rows) if record else {}
    # Earlier failures go last, in case they take the GPU with them again.
    left = [key for key in entries if key not in rows] + [key for key in entries if key in rows and rows[key].failure]
    experts_left = [key for key in experts if key not in rows or rows[key].failure]
    with processes() as pool:
        measured = chain(
            benchmark([entries[key] for key in left], target, pool, open_sizes),
            benchmark_experts([experts[key] for key in experts_left], resolve(target)),
        )
        left = [*left, *experts_left]
        machine = _machine(resolve(target))
        if record:
            record.start(machine)
        for key, row in zip(left, with_progress(measured, len(left), "timing"), strict=True):
            rows[key] = replace(row, set=key[0])
            if record:
                record.add(rows[key])
    present(machine, [rows[key] for key in (*entries, *experts)], as_json, picture, layers=True)


def _read_set(source: str, changes: dict[str, Any]) -> list[tuple[str, Entry]]:
    """Each entry, with a name for the set that tells its variants apart."""
    name, *suffixes = source.split("+")
    if name not in bundled_names():
        name, suffixes = source, []
    for suffix in suffixes:
        if suffix not in _SUFFIXES:
            raise ArgumentError(f"{name}: unknown option {quote(suffix)}; {suggest(suffix, _SUFFIXES)}")
        changes = changes | _SUFFIXES[suffix]
    words = [changes["dtype"], changes["gemm"], changes["batch"] and f"batch{changes['batch']}"]
    words += [changes["channels_first"] and "channels-first", changes["fused"] and "fused"]
    words += [changes.get("precision"), changes.get("portable") and "portable"]
    label = "+".join([Path(name).stem, *filter(None, words)])
    return [(label, entry) for entry in vary(load_problems(name), **changes)]


def _machine(target: Target) -> dict[str, str]:
    torch = peer_arrays(target).xp
    found = {
        "target": target.name,
        "device": f"{platform.machine()} CPU" if target.on_host else torch.cuda.get_device_name(),
        "peer": f"PyTorch {torch.__version__}",
    }
    if not target.on_host:
        found["MIOpen" if torch.version.hip else "cuDNN"] = str(torch.backends.cudnn.version())
    if tuning_file().exists() and tuning_file().stat().st_size:
        found["selection"] = "with a tuning file"
    for package in ("ckbuilder", "hip-python", "nvidia-cuda-nvrtc"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
