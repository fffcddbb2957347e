"""Whole steps, streams of new sizes and cold starts, beside stock PyTorch: `python -m ckbuilder.bench.models`."""

import copy
import itertools
import json
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from enum import StrEnum
from importlib import import_module
from statistics import median
from typing import Annotated, Any

import torch
import typer
from torch import Tensor, nn

from ckbuilder.backends.code import cores
from ckbuilder.bench.fresh import (
    ColdTiming,
    JobTiming,
    Setup,
    StreamTiming,
    default_device,
    time_cold_start,
    time_job,
    time_stream,
)
from ckbuilder.bench.workloads import JOBS, STREAMS, Factory, trainer
from ckbuilder.errors import ArgumentError
from ckbuilder.problem.spelling import printable
from ckbuilder.torch import convert, precompile

_WARM_UP = 2
_ROUNDS = 11


class Library(StrEnum):
    TORCHVISION = "torchvision"
    TIMM = "timm"


class Format(StrEnum):
    CHANNELS_LAST = "channels_last"
    CONTIGUOUS = "contiguous"


class Mode(StrEnum):
    EAGER = "eager"
    COMPILED = "compiled"


class Step(StrEnum):
    TRAINING = "training"
    INFERENCE = "inference"


MODELS = {
    Library.TORCHVISION: ["resnet50", "resnext50_32x4d", "convnext_tiny", "mobilenet_v2"],
    Library.TIMM: ["resnet50", "resnext50_32x4d", "convnext_tiny", "mobilenetv2_100"],
}


@dataclass(frozen=True)
class Timing:
    stock_ms: float
    ours_ms: float
    stock_host_ms: float
    ours_host_ms: float
    """The part of a step spent issuing work. Close to `ours_ms`, it means that the GPU waits for Python."""
    difference: float
    """Between the first step's logits, relative to the stock ones' norm."""


def _precision(step: Step, device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, torch.bfloat16) if step is Step.TRAINING else torch.no_grad()


def _stepper(model: nn.Module, images: Tensor, step: Step, mode: Mode) -> Callable[[], Tensor]:
    forward: Any = torch.compile(model, fullgraph=True) if mode is Mode.COMPILED else model
    if step is Step.TRAINING:
        return trainer(model, forward, images)
    return torch.no_grad()(lambda: forward(images))


def _time(run: Callable[[], Tensor], steps: int, device: torch.device) -> tuple[float, float]:
    """Milliseconds for one step, and for issuing the first, when no queue can be full yet."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    run()
    issued = time.perf_counter()
    for _ in range(steps - 1):
        run()
    synchronize()
    return (time.perf_counter() - start) * 1e3 / steps, (issued - start) * 1e3


class Comparison:
    """A model on PyTorch's kernels and on ours, compiled and warmed up.

    Training is SGD on fp32 weights under bf16 autocast. Inference is in bf16 throughout, and ours is always fused.
    """

    def __init__(
        self, model: nn.Module, images: Tensor, layout: Format, step: Step, mode: Mode, fuse: bool = False
    ) -> None:
        dtype = torch.float32 if step is Step.TRAINING else torch.bfloat16
        memory_format = torch.channels_last if layout is Format.CHANNELS_LAST else torch.contiguous_format
        images, self._device = images.to(dtype=dtype, memory_format=memory_format), images.device
        stock = copy.deepcopy(model).train(step is Step.TRAINING)
        stock.to(images.device, dtype, memory_format=memory_format)  # type: ignore[call-overload]
        ours = convert(copy.deepcopy(stock), fuse=fuse or step is Step.INFERENCE)
        with _precision(step, images.device):
            precompile(ours, images)
        self.runs, logits = [_stepper(each, images, step, mode) for each in (stock, ours)], []
        for run in self.runs:
            torch.manual_seed(0)
            logits.append(run().double())
        self._difference = float((logits[1] - logits[0]).norm() / logits[0].norm())

    def time(self, steps: int) -> Timing:
        for run in self.runs:
            _time(run, _WARM_UP, self._device)
        # In turns, so that a drifting clock rate touches both alike.
        rounds = [[_time(run, steps, self._device) for run in self.runs] for _ in range(_ROUNDS)]
        return Timing(
            median(theirs[0] for theirs, _ in rounds),
            median(mine[0] for _, mine in rounds),
            median(theirs[1] for theirs, _ in rounds),
            median(mine[1] for _, mine in rounds),
            self._difference,
        )


def _create(library: Library, name: str) -> nn.Module:
    torch.manual_seed(0)
    try:
        package = import_module(library)
        model: nn.Module = package.create_model(name) if library is Library.TIMM else package.models.get_model(name)
    except (ImportError, RuntimeError, ValueError) as error:
        raise ArgumentError(f"{library} cannot make {name!r}: {error}") from None
    return model


def _stream_text(timing: StreamTiming) -> str:
    means, medians = (timing.stock_mean_ms, timing.ours_mean_ms), (timing.stock_median_ms, timing.ours_median_ms)
    worst = timing.stock_worst_ms, timing.ours_worst_ms
    return "; ".join(
        f"{name} stock {stock:.1f} ms, ours {ours:.1f} ms, speed-up {stock / ours:.2f}"
        for name, (stock, ours) in (("mean", means), ("median", medians), ("worst", worst))
    )


def _cold_text(timing: ColdTiming) -> str:
    more = timing.precompile_s + timing.ours_s - timing.stock_s
    return (
        f"stock {timing.stock_s:.2f} s; precompile {timing.precompile_s:.2f} s + {timing.ours_s:.2f} s: {more:+.2f} s"
    )


def _job_text(timing: JobTiming) -> str:
    return (
        f"stock {timing.stock_ms:.1f} ms, compiled {timing.compiled_ms:.1f} ms, ours {timing.ours_ms:.1f} ms, "
        f"speed-up {timing.stock_ms / timing.ours_ms:.2f}; "
        f"peak memory stock {timing.stock_peak_bytes / 1e9:.2f} GB, ours {timing.ours_peak_bytes / 1e9:.2f} GB"
    )


def _time_fresh(
    jobs: list[str], streams: list[str], cold_starts: list[str], setup: Setup, hardware: str, as_json: bool
) -> None:
    kinds: list[tuple[str, list[str], dict[str, Factory], Callable[..., Any], Callable[..., str]]] = [
        ("job", jobs, JOBS, time_job, _job_text),
        ("stream", streams, STREAMS, time_stream, _stream_text),
        ("cold", cold_starts, JOBS, time_cold_start, _cold_text),
    ]
    for kind, names, known, _, _ in kinds:
        if unknown := [name for name in names if name not in known]:
            raise typer.BadParameter(f"--{kind}: expected {' or '.join(known)}; got {unknown[0]!r}")
    if not as_json:
        print(f"{hardware}, {cores()} cores, PyTorch {torch.__version__}")
    for kind, names, known, measure, text in kinds:
        for name in names:
            try:
                timing = measure(known[name], setup)
            except ImportError as error:
                raise typer.BadParameter(f"cannot make {name!r}: {error}") from None
            if as_json:
                case = {"model": name, "step": kind, "fuse": setup is Setup.FUSE, "setup": setup, "cores": cores()}
                row = json.dumps({"version": 1, "hardware": hardware, **case, **asdict(timing)})
            else:
                row = f"{name}: {text(timing)}; {timing.kernels} kernels; difference {timing.difference:.1e}"
            print(row, flush=True)


def main(
    models: Annotated[
        list[str] | None, typer.Argument(help="The library's names. Default: four well-known ones.")
    ] = None,
    library: Library = Library.TORCHVISION,
    formats: Annotated[list[Format] | None, typer.Option("--format", help="Default: both.")] = None,
    modes: Annotated[list[Mode] | None, typer.Option("--mode", help="Default: eager.")] = None,
    kinds: Annotated[list[Step] | None, typer.Option("--step", help="Default: both.")] = None,
    batch: Annotated[int, typer.Option(min=1)] = 128,
    size: Annotated[int, typer.Option(min=1, help="The images' height and width.")] = 224,
    steps: Annotated[int, typer.Option(min=1, help="Steps in each of the timed rounds.")] = 5,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object a line.")] = False,
    streams: Annotated[
        list[str] | None, typer.Option("--stream", help=f"Time calls with new sizes: {', '.join(STREAMS)}.")
    ] = None,
    cold_starts: Annotated[
        list[str] | None, typer.Option("--cold", help="Time a job's start from an empty cache.")
    ] = None,
    fuse: Annotated[bool, typer.Option(help="Fuse in training too, and for --job, --stream and --cold.")] = False,
    jobs: Annotated[
        list[str] | None, typer.Option("--job", help=f"Time a step and its peak memory: {', '.join(JOBS)}.")
    ] = None,
    enable: Annotated[bool, typer.Option(help="For those three, call enable() and convert nothing.")] = False,
) -> None:
    """Time whole steps in bf16, with random weights, on our kernels and on PyTorch's own."""
    device = default_device()
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    if enable and (fuse or not (jobs or streams or cold_starts)):
        raise typer.BadParameter("--enable: expected --job, --stream or --cold with it, and no --fuse")
    if jobs or streams or cold_starts:
        setup = Setup.ENABLE if enable else Setup.FUSE if fuse else Setup.CONVERT
        if models:
            raise typer.BadParameter("expected models, or --job, --stream and --cold; got both")
        _time_fresh(jobs or [], streams or [], cold_starts or [], setup, hardware, as_json)
        return
    torch.backends.cudnn.benchmark = True
    try:
        made = {name: _create(library, name).to(device) for name in models or MODELS[library]}
    except ArgumentError as error:
        raise typer.BadParameter(printable(str(error))) from None
    images = torch.randn(batch, 3, size, size, device=device)
    line = "{:18} {:13} {:9} {:8} {:>9} {:>9} {:>8} {:>9} {:>10}".format
    if not as_json:
        print(f"{hardware}, PyTorch {torch.__version__}, {library}, batch {batch}, {size} x {size}")
        print(line("model", "format", "step", "mode", "stock ms", "ours ms", "speed-up", "host ms", "difference"))
    for mode, layout, name, step in itertools.product(modes or [Mode.EAGER], formats or Format, made, kinds or Step):
        torch.compiler.reset()
        timing = Comparison(made[name], images, layout, step, mode, fuse).time(steps)
        if as_json:
            case = {"model": name, "format": layout, "step": step, "mode": mode, "batch": batch, "size": size}
            row = json.dumps({"version": 1, "hardware": hardware, "library": library, **case, **asdict(timing)})
        else:
            figures = timing.stock_ms, timing.ours_ms, timing.stock_ms / timing.ours_ms, timing.ours_host_ms
            row = line(name, layout, step, mode, *(f"{each:.2f}" for each in figures), f"{timing.difference:.1e}")
        print(row, flush=True)


if __name__ == "__main__":
    typer.run(main)
