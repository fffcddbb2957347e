"""The command line. Each command has a file."""

import sys
from collections.abc import Sequence

import typer

from ckbuilder.cli.bench import bench
from ckbuilder.cli.cache import cache
from ckbuilder.cli.doctor import doctor
from ckbuilder.cli.list import list_kernels
from ckbuilder.cli.output import complain
from ckbuilder.cli.report import report
from ckbuilder.cli.run import run
from ckbuilder.cli.schema import schema
from ckbuilder.cli.tune import compile_bundle, tune
from ckbuilder.tuning.batches import describe

app = typer.Typer(
    help="Build, check and time convolution and grouped GEMM kernels for AMD, NVIDIA and the CPU.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("list")(list_kernels)
for _command in (run, bench, report, tune, doctor, cache, schema):
    app.command()(_command)
app.command("compile")(compile_bundle)


def main(arguments: Sequence[str] | None = None) -> None:
    """Exit with 0, with 1 if some problem failed, or with 2 if the command could not be carried out."""
    try:
        app(arguments, prog_name="ckbuilder")
    except Exception as error:
        complain(f"error: {describe(error)}")
        sys.exit(2)
