"""`ckbuilder doctor`."""

import platform
import re
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import typer

from ckbuilder.backends import cache_folder, compile_kernels, current_device
from ckbuilder.bench import in_parallel
from ckbuilder.bench.layer import resolve
from ckbuilder.bench.rows import job_of
from ckbuilder.builder import ConvolutionBuilder
from ckbuilder.cli import options
from ckbuilder.cli.output import say, show_json, show_table, with_progress
from ckbuilder.families import rank
from ckbuilder.families.base import Candidate
from ckbuilder.instance import Instance
from ckbuilder.problem import Direction, Problem, parse_problem
from ckbuilder.reference import arrays_for, check
from ckbuilder.selection import choose
from ckbuilder.targets import Target
from ckbuilder.tuning.batches import describe
from ckbuilder.tuning.declared import bind_usual, usual_form

_LIBRARIES = re.compile(r"ckbuilder|numpy|ml.dtypes|pydantic|torch|cupy.*|hip.python|cuda.bindings|nvidia.cuda.nvrtc.*")
_COMPILERS = {"host": ("C++ compiler", "host"), "hip": ("hiprtc", "gfx942"), "cuda": ("NVRTC", "sm_80")}

_IMAGE = {"layout": "NHWC", "dtype": "fp16", "batch": 2, "input_size": [14, 18], "filter_size": 3, "padding": 1}
_DENSE = {**_IMAGE, "in_channels": 64, "out_channels": 128}
_UNFOLD = {**_IMAGE, "op": "image_to_column", "channels": 16}
_SHAPES = [_DENSE, {**_DENSE, "groups": 64, "out_channels": 64}, {**_DENSE, "groups": 16, "out_channels": 64}]
# Between them these reach every family, and every type of matrix and dot instruction.
_PROBLEMS: list[dict[str, Any]] = [
    *({**shape, "direction": direction} for shape in _SHAPES for direction in Direction),
    {**_DENSE, "in_channels": 3, "stride": 2},
    {**_DENSE, "in_channels": 3, "stride": 3, "direction": "backward_data"},
    {**_DENSE, "groups": 64, "out_channels": 64, "filter_size": 7},
    {**_DENSE, "dtype": "bf16", "epilogue": "relu(acc + bias) + residual"},
    {**_DENSE, "layout": "NCHW", "stride": 2, "direction": "backward_data"},
    *({**_DENSE, "dtype": dtype} for dtype in ("fp32", "int8", "fp8")),
    {"op": "grouped_gemm", "layout": "RCR", "dtype": "fp16", "sizes": [[70, 128, 64], [0, 128, 64], [150, 128, 64]]},
    _UNFOLD,
    {**_UNFOLD, "op": "column_to_image"},
]


def doctor(target: options.TargetName = None, as_json: options.AsJson = False) -> None:
    """Find GPUs and compilers, and check every kernel family."""
    named = resolve(target)
    resolved = named.on_device(current_device().target) or named  # Candidates depend on its count of units.
    found, ready = _environment(resolved)
    if not as_json:
        for name, value in found.items():
            say(f"{name}: {value}")
    trials = _trials(resolved) if ready else []
    checks = list(with_progress(_checks(trials, resolved), len(trials), "checking"))
    failed = [each for each in checks if each["failure"]]
    if as_json:
        show_json(environment=found, ready=ready, checks=checks)
    elif ready:
        say()
        rows = ((x["family"], x["job"], x["dtype"], "FAILED" if x["failure"] else "ok") for x in checks)
        show_table(("family", "job", "dtype", "result"), rows)
        for each in failed:
            say(f"\n{each['kernel']} on {each['problem']}:\n{each['failure']}", "red")
        say(f"\n{len(checks) - len(failed)} of {len(checks)} correct on {resolved.name}", "bold")
    else:
        say(f"\nNothing can run on {resolved.name} until its compiler and arrays, above, are mended.", "red")
    raise typer.Exit(int(bool(failed) or not ready))


def _environment(target: Target) -> tuple[dict[str, str], bool]:
    """What was found, with the remedy for what was not; and whether the target can run."""
    device = current_device()
    installed = {
        f"{each.name} {each.version}" for each in metadata.distributions() if _LIBRARIES.fullmatch(each.name or "")
    }
    found = {
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "libraries": ", ".join(sorted(installed)),
        "GPU": "none found; one needs its driver, and ckbuilder[cuda], or ckbuilder[rocm] with PyTorch or CuPy for ROCm"
        if device.is_host
        else f"{device}, {device.target.name}, {device.target.units} units",
        "target": target.name,
        "cache": str(cache_folder()),
    }
    probed = [target.name if backend == target.backend else usual for backend, (_, usual) in _COMPILERS.items()]
    built = in_parallel(lambda name: ConvolutionBuilder(parse_problem(_UNFOLD), name).build(), probed)
    ready = True
    for (backend, (compiler, _)), name, outcome in zip(_COMPILERS.items(), probed, built, strict=True):
        needed = backend == target.backend
        if isinstance(outcome, str):
            found[compiler] = f"{'FAILED' if needed else 'not needed here'}: {outcome}"
            ready &= not needed
        else:
            found[compiler] = f"compiles for {name}"
    try:
        found["arrays"] = arrays_for(target).xp.__name__
    except Exception as error:
        found["arrays"], ready = f"FAILED: {describe(error)}", False
    return found, ready


def _trials(target: Target) -> list[tuple[Problem, Candidate]]:
    """Each family's best candidate, once for each direction and type that it takes."""
    trials: dict[tuple[str, str, str], tuple[Problem, Candidate]] = {}
    for problem in map(parse_problem, _PROBLEMS):
        for candidate in rank(bind_usual(problem, target).work, target):
            if candidate.refusal is None:
                trials.setdefault((candidate.family, job_of(problem), problem.dtype), (problem, candidate))
    return [trials[key] for key in sorted(trials)]


def _checks(trials: list[tuple[Problem, Candidate]], target: Target) -> Iterator[dict[str, Any]]:
    def build(trial: tuple[Problem, Candidate]) -> Instance:
        """A builder would compile a grouped GEMM for lists, which not every family takes."""
        problem, candidate = trial
        compile_kernels(choose(bind_usual(problem, target), target, candidate).kernels, target)
        return Instance(problem, target, candidate)

    for (problem, candidate), instance in zip(trials, in_parallel(build, trials), strict=True):
        try:
            failure = (
                instance if isinstance(instance, str) else check(instance, problem, form=usual_form(problem)).complaint
            )
        except Exception as error:
            failure = describe(error)
        yield {
            "family": candidate.family,
            "kernel": candidate.name,
            "job": job_of(problem),
            "dtype": str(problem.dtype),
            "problem": problem.model_dump(mode="json", exclude_none=True),
            "failure": failure,
        }
