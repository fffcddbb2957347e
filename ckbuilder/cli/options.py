"""The arguments that commands share."""

import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from ckbuilder.bench import select, vary
from ckbuilder.cli.output import complain
from ckbuilder.problem import Entry, SkippedLineWarning, load_problems
from ckbuilder.problem.files import bundled_names

Source = Annotated[
    str,
    typer.Argument(
        metavar="PROBLEMS",
        help=f"A .json or .toml file, an MIOpen log, an MIOpenDriver line, or one of {', '.join(bundled_names())}.",
    ),
]
TargetName = Annotated[
    str | None,
    typer.Option("--target", help="gfx942, sm_90, host, host:gfx1100 and so on. Default: the GPU, else the host."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Filter = Annotated[
    list[str] | None, typer.Option("--filter", help="Only this name, or names that hold this text. May be repeated.")
]
Direction = Annotated[str | None, typer.Option(help="Use forward, backward_data, backward_weight, or all three: all.")]
Dtype = Annotated[str | None, typer.Option(help="Use fp32, fp16, bf16, fp8 or int8.")]
Gemm = Annotated[str | None, typer.Option(help="Use auto, xdl, wmma or dl.")]
Batch = Annotated[int | None, typer.Option(help="Use this batch size.")]
ChannelsFirst = Annotated[bool, typer.Option("--channels-first", help="Use NCHW and its kin.")]
Plot = Annotated[
    Path | None, typer.Option("--plot", help="Draw speed-ups and a roofline into this .png, .svg or .pdf file.")
]


def read_entries(source: str, patterns: list[str] | None, **changes: Any) -> list[Entry]:
    with warnings.catch_warnings(record=True) as skipped:
        warnings.simplefilter("always", SkippedLineWarning)
        entries = load_problems(source)
    for warning in skipped:
        complain(f"warning: {warning.message}")
    return vary(select(entries, patterns or []), **changes)
