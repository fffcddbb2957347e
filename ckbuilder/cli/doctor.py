"""`ckbuilder doctor`."""

import platform
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import typer

from ckbuilder.backends import cache_folder, compile_kernels, cuda_versions, current_device, hiprtc, nvrtc
from ckbuilder.backends.discovery import current_gpu
from ckbuilder.bench import in_parallel
from ckbuilder.bench.layer import resolve
from ckbuilder.bench.rows import job_of
from ckbuilder.cli import options
from ckbuilder.cli.output import say, show_json, show_table, with_progress
from ckbuilder.errors import CkBuilderError
from ckbuilder.families import rank
from ckbuilder.families.base import Candidate
from ckbuilder.folders import NO_FOLDER
from ckbuilder.instance import Instance
from ckbuilder.problem import Direction, Problem, parse_problem
from ckbuilder.reference import arrays_for, check
from ckbuilder.selection import choose
from ckbuilder.targets import Target, parse_target
from ckbuilder.tuning.batches import describe
from ckbuilder.tuning.declared import bind_usual, usual_form

_LIBRARIES = re.compile(r"ckbuilder|numpy|ml.dtypes|pydantic|torch|cupy.*|hip.python|nvidia.cuda.nvrtc.*")
_MIN_VERSIONS = {"torch": (2, 9), "cupy": (13, 0), "hip-python": (7, 0)}
"""By the start of a distribution's name, since CuPy's goes on to name its GPU stack."""
_COMPILERS = {"host": ("C++ compiler", "host"), "hip": ("hiprtc", "gfx942"), "cuda": ("NVRTC", "sm_80")}

_IMAGE: dict[str, Any] = {
    "layout": "NHWC",
    "dtype": "fp16",
    "batch": 2,
    "input_size": [14, 18],
    "filter_size": 3,
    "padding": 1,
}
_DENSE = {**_IMAGE, "in_channels": 64, "out_channels": 128}
_UNFOLD = {**_IMAGE, "op": "image_to_column", "channels": 16}
_NORM = {name: _IMAGE[name] for name in ("layout", "dtype", "batch", "input_size")}
_NORM |= {"op": "normalization", "channels": 48, "epilogue": "silu(acc * gamma + beta + residual)"}
_NORM_BACKWARD = {"direction": "backward", "gradients": ["gamma", "beta", "residual"]}
_SHAPES = [_DENSE, {**_DENSE, "groups": 64, "out_channels": 64}, {**_DENSE, "groups": 16, "out_channels": 64}]
_FP32_STEM = {
    "in_channels": 3,
    "dtype": "fp32",
    "layout": "NCHW",
    "implementation": {"family": "ConvDirect_FewChannels", "tf32": True},
}
# By type. Only gfx950 has this pipeline, and picks it by itself only for far larger problems.
_ASYNC = {
    "bf16": {"pipeline": "async", "tile": [256, 256, 64]},
    "fp16": {"pipeline": "async", "tile": [256, 128, 64], "scheduler": "interwave"},
    "fp8": {"pipeline": "async", "tile": [128, 128, 128]},
}
_RESAMPLED: list[dict[str, Any]] = [
    *({**_DENSE, "direction": each, "upsample": 2, "padding_mode": ["reflect", "circular"]} for each in Direction),
    {**_DENSE, "upsample": 2, "padding_mode": "replicate", "implementation": {"fold_upsample": True}},
]
_TOKENS = {"op": "expert_step", "dtype": "bf16", "tokens": 150}
_EXPERTS = {"op": "grouped_gemm", "layout": "RCR", "dtype": "bf16", "sizes": [[m, 256, 256] for m in (70, 0, 150)]}
_EXPERT_LAYER: list[dict[str, Any]] = [
    {**_TOKENS, "step": "sort", "top_k": 4, "experts": 16},
    {**_TOKENS, "step": "sum", "top_k": 4, "width": 128},
    {**_TOKENS, "step": "quantize", "width": 256},
    {**_TOKENS, "step": "gate_gradient", "top_k": 4, "width": 128, "gate": "swiglu"},
    {**_EXPERTS, "gather": "a", "gate": "swiglu", "keep_ungated": True},
    {**_EXPERTS, "gather": "b", "layout": "CRR", "sizes": [[256, 128, k] for k in (120, 0, 150)]},
    {**_EXPERTS, "dtype": "fp8", "block_scales": True},
    {**_EXPERTS, "dtype": "fp8", "block_scales": True, "gate": "swiglu", "implementation": {"fast_sums": True}},
]
_CAUSAL = {"op": "causal_conv", "dtype": "bf16", "batch": 3, "channels": 48, "input_size": 40, "filter_size": 4}
# Between them these reach every family, and every type of matrix and dot instruction.
_PROBLEMS: list[dict[str, Any]] = [
    *({**shape, "direction": direction} for shape in _SHAPES for direction in Direction),
    {**_DENSE, "in_channels": 3, "stride": 2},
    *({**_DENSE, **_FP32_STEM, "direction": direction} for direction in ("forward", "backward_weight")),
    {**_DENSE, "in_channels": 3, "stride": 3, "direction": "backward_data"},
    {**_DENSE, "in_channels": 1, "filter_size": 8, "stride": 4, "direction": "backward_data"},
    {**_DENSE, "groups": 64, "out_channels": 64, "filter_size": 7},
    *({**_IMAGE, "in_channels": 1, "out_channels": 1, "layout": "NCHW", "direction": each} for each in Direction),
    {**_DENSE, "dtype": "bf16", "epilogue": "relu(acc + bias) + residual"},
    {**_DENSE, "layout": "NCHW", "stride": 2, "direction": "backward_data"},
    *({**_DENSE, "dtype": dtype} for dtype in ("fp32", "int8", "fp8")),
    {"op": "grouped_gemm", "layout": "RCR", "dtype": "fp16", "sizes": [[70, 128, 64], [0, 128, 64], [150, 128, 64]]},
    *({**_DENSE, "dtype": x, "direction": way, "implementation": _ASYNC[x]} for x in _ASYNC for way in Direction),
    *_RESAMPLED,
    *_EXPERT_LAYER,
    {**_DENSE, "statistics": 32},
    *({**_NORM, "kind": kind, **more} for kind in ("batch", "rms") for more in ({}, _NORM_BACKWARD)),
    _UNFOLD,
    {**_UNFOLD, "op": "column_to_image"},
    {**_CAUSAL, "layout": "NCW", "activation": "silu", "arrays": ["bias", "conv_state", "slots"]},
    {**_CAUSAL, "layout": "NWC", "activation": "silu", "arrays": ["seq_idx", "dweight"], "direction": "backward"},
]


def doctor(target: options.TargetName = None, as_json: options.AsJson = False) -> None:
    """Find GPUs and compilers, and check every kernel family."""
    named = resolve(target)
    resolved = named.on_device(current_device().target) or named  # Candidates depend on the count of SMs or CUs.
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
        say(f"\nNothing can run on {resolved.name} until what FAILED above is put right.", "red")
    raise typer.Exit(int(bool(failed) or not ready))


def _environment(target: Target) -> tuple[dict[str, str], bool]:
    """What was found, with the remedy for what is missing or too old; and whether the target can run."""
    libraries = {each.name: each.version for each in metadata.distributions() if _LIBRARIES.fullmatch(each.name or "")}
    found = {
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "libraries": ", ".join(f"{name} {version}" for name, version in sorted(libraries.items())),
        **_outdated(libraries),
        "GPU": _describe_gpu(),
    }
    if driver := cuda_versions.driver_version():
        found["NVIDIA's driver"] = f"supports CUDA {cuda_versions.dotted(driver)}"
    found["target"] = target.name
    has_cache = cache_folder() != NO_FOLDER
    found["cache"] = (
        str(cache_folder()) if has_cache else "none, since there is no home folder: set CKBUILDER_CACHE_DIR"
    )

    def check_compiler(backend: str) -> str:
        is_needed = backend == target.backend
        try:
            return _probe_compiler(target if is_needed else parse_target(_COMPILERS[backend][1]))
        except Exception as error:
            return f"{'FAILED' if is_needed else 'not needed here'}: {describe(error)}"

    reports = in_parallel(check_compiler, list(_COMPILERS))
    found.update(zip((compiler for compiler, _ in _COMPILERS.values()), reports, strict=True))
    try:
        found["arrays"] = arrays_for(target).xp.__name__
    except Exception as error:
        found["arrays"] = f"FAILED: {describe(error)}"
    return found, not any(report.startswith("FAILED") for report in found.values())


def _outdated(libraries: dict[str, str]) -> dict[str, str]:
    """The remedy for each library that is too old. This is no failure in itself, since the user may not need it."""
    remedies = {}
    for name, version in libraries.items():
        release = tuple(map(int, re.findall(r"\d+", version)[:2]))
        for prefix, (major, minor) in _MIN_VERSIONS.items():
            if name.replace("_", "-").startswith(prefix) and release < (major, minor):
                remedies[name] = f"{version} is too old: `pip install '{name}>={major}.{minor}'`"
    return remedies


def _describe_gpu() -> str:
    try:
        gpu = current_gpu()
    except CkBuilderError as error:
        return f"unusable: {error}"
    if gpu is None:
        return "none found; one needs its driver, and ckbuilder[cuda], or ckbuilder[rocm] with PyTorch or CuPy for ROCm"
    return f"{gpu}, {gpu.target.name}, {gpu.target.multiprocessors} multiprocessors"


def _probe_compiler(target: Target) -> str:
    """Compile a small kernel, and say which compiler did. Raises if that fails, or if the driver cannot load it."""
    code, *_ = compile_kernels(choose(bind_usual(parse_problem(_UNFOLD), target), target).kernels, target)
    report = f"compiles for {target.name}"
    if target.backend == "hip":
        return f"{report} with {Path(hiprtc.find(target).installation.hiprtc[0]).resolve()}"
    if target.backend == "cuda":
        compiler = nvrtc.find(target)
        if cuda_versions.driver_version():
            cuda_versions.check_loadable(code.binary)
        return f"{report} with {compiler.library[0]}, release {cuda_versions.dotted(compiler.version)}"
    return report


def _trials(target: Target) -> list[tuple[Problem, Candidate]]:
    """Each family's best candidate, once for each direction and type that it takes.

    The async pipeline, and what only some of the problems' fields reach, are checked apart.
    """
    trials: dict[tuple[Any, ...], tuple[Problem, Candidate]] = {}
    for fields in _PROBLEMS:
        problem = parse_problem(fields)
        extras = sorted({*fields, *fields.get("implementation", ())} & {"upsample", "fold_upsample", "statistics"})
        extras += [fields["step"]] if "step" in fields else sorted(getattr(problem, "expert_fields", ()))
        for candidate in rank(bind_usual(problem, target).work, target):
            if candidate.refusal is None:
                is_async = candidate.settings.get("pipeline") == "async"
                key = candidate.family, job_of(problem), problem.dtype, is_async, *extras
                trials.setdefault(key, (problem, candidate))
                if extras:  # The families share that code, so the best one will do.
                    break
    return [trials[key] for key in sorted(trials)]


def _checks(trials: list[tuple[Problem, Candidate]], target: Target) -> Iterator[dict[str, Any]]:
    def build(trial: tuple[Problem, Candidate]) -> Instance:
        """This skips the builder, which would compile a grouped GEMM's list form. Some families lack that form."""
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
