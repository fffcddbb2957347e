"""The arguments that commands share."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from ckbuilder.bench import select, vary
from ckbuilder.problem import Entry, load_problems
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
Plot = Annotated[
    Path | None, typer.Option("--plot", help="Draw speed-ups and a roofline into this .png, .svg or .pdf file.")
]


@dataclass(frozen=True)
class Variation:
    """The options that pick some of a file's problems and change them."""

    patterns: Annotated[
        list[str] | None,
        typer.Option("--filter", metavar="TEXT", help="Only this name, or names that hold this text. May be repeated."),
    ] = None
    direction: Annotated[str | None, typer.Option(help="Use forward, backward_data, backward_weight, or all.")] = None
    dtype: Annotated[str | None, typer.Option(help="Use fp32, fp16, bf16, fp8 or int8.")] = None
    gemm: Annotated[str | None, typer.Option(help="Use auto, xdl, wmma or dl.")] = None
    batch: Annotated[int | None, typer.Option(help="Use this batch size.")] = None
    channels_first: Annotated[bool, typer.Option("--channels-first", help="Use NCHW and its kin.")] = False

    @property
    def changes(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "patterns"}

    def read(self, source: str) -> list[Entry]:
        return vary(select(load_problems(source), self.patterns or []), **self.changes)


def with_variation(command: Callable[..., None]) -> Callable[..., None]:
    """typer has no groups of options, so this shows it the fields of a command's `variation` in that one's place."""
    fields = signature(Variation).parameters

    @wraps(command)
    def spread(**given: Any) -> None:
        command(variation=Variation(**{name: given.pop(name) for name in fields}), **given)

    own = (each for each in signature(command).parameters.values() if each.name != "variation")
    shown = [each.replace(kind=Parameter.KEYWORD_ONLY) for each in (*own, *fields.values())]
    vars(spread)["__signature__"] = Signature(shown)
    return spread
