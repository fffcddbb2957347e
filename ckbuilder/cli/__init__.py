"""The command line."""

import re
import sys
import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated

import typer

from ckbuilder import __version__
from ckbuilder.cli.bench import bench
from ckbuilder.cli.cache import cache
from ckbuilder.cli.calibrate import calibrate
from ckbuilder.cli.doctor import doctor
from ckbuilder.cli.list import list_kernels
from ckbuilder.cli.options import with_variation
from ckbuilder.cli.output import complain, say
from ckbuilder.cli.report import report
from ckbuilder.cli.run import run
from ckbuilder.cli.schema import schema
from ckbuilder.cli.survey import survey
from ckbuilder.cli.tune import compile_bundle, tune
from ckbuilder.errors import ArgumentError
from ckbuilder.problem import SkippedLineWarning
from ckbuilder.tuning.batches import describe

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("list")(with_variation(list_kernels))
app.command()(with_variation(run))
app.command()(with_variation(bench))
app.command()(with_variation(tune))
app.command("compile")(with_variation(compile_bundle))
for _command in (calibrate, report, doctor, survey, cache, schema):
    app.command()(_command)


@app.callback(invoke_without_command=True)
def _options(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Build, check and time convolution and grouped GEMM kernels for AMD, NVIDIA and the CPU."""
    if version:
        say(f"ckbuilder {__version__}")
        raise typer.Exit


def main(arguments: Sequence[str] | None = None) -> None:
    """Exit with 0, with 1 if some problem failed, or with 2 if the command could not be carried out."""
    words = sys.argv[1:] if arguments is None else arguments
    try:
        if any(re.search(r"MIOpenDriver\S*$", one) and two.startswith("conv") for one, two in pairwise(words)):
            raise ArgumentError("expected an MIOpenDriver line as one argument: put it in single quotes")
        with warnings.catch_warnings():
            warnings.simplefilter("always", SkippedLineWarning)
            warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
            app(words, prog_name="ckbuilder")
    except Exception as error:
        complain(f"error: {describe(error)}")
        sys.exit(2)
