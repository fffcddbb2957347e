"""The builder: lists the kernels for a problem, and makes an instance."""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from ckbuilder.backends import current_device
from ckbuilder.binding import Bound
from ckbuilder.errors import ArgumentError, CompilerError, DeviceError, UnsupportedProblem
from ckbuilder.families.base import Candidate
from ckbuilder.instance import Instance
from ckbuilder.problem import Problem, parse_problem
from ckbuilder.selection import choose
from ckbuilder.selection.description import describe
from ckbuilder.selection.winners import ranked
from ckbuilder.targets import Target, parse_target
from ckbuilder.tuning.bundle import Bundle
from ckbuilder.tuning.declared import bind_expected


class ConvolutionBuilder:
    """Selects and compiles kernels for a convolution, a grouped GEMM, a norm or a rearrangement.

    `target` is an architecture such as "gfx942" or "sm_90", "host", or "host:gfx942". With None, an instance runs
    wherever its arrays are, and listing is for the current GPU, else the host.
    """

    def __init__(self, problem: Problem | Mapping[str, Any], target: str | None = None) -> None:
        if isinstance(problem, Mapping):
            problem = parse_problem(problem)
        if not isinstance(problem, Problem):
            raise ArgumentError(
                f"problem: expected a descriptor such as ProblemDescriptor; got {type(problem).__name__}"
            )
        self.problem = problem
        self._named_target = None if target is None else parse_target(target)

    @cached_property
    def _target(self) -> Target:
        return self._named_target or current_device().target

    @cached_property
    def _bound(self) -> Bound:
        return bind_expected(self.problem, self._target)

    @property
    def target(self) -> str:
        """The name of the target that is listed for."""
        return self._target.name

    def candidates(self) -> list[Candidate]:
        """Every configuration considered, the best first. While sizes are open, typical ones stand in for them."""
        return ranked(self._bound.work, self._target)

    def kernel_names(self) -> list[str]:
        """The selected kernels in launch order: with their configurations, or bare names while sizes are open."""
        return choose(self._bound, self._target, ranking=ranked).names

    def describe(self) -> str:
        """A short text for people: the problem, the selected kernels, and each of their parameters by name."""
        return describe(choose(self._bound, self._target, ranking=ranked))

    def build(
        self,
        tune: bool = False,
        *,
        candidate: Candidate | None = None,
        bundle: str | os.PathLike[str] | None = None,
        wait: bool = True,
    ) -> Instance:
        """An instance, compiled now if all sizes are declared and else on its first run.

        `tune` times the leading candidates, unless the tuning file has a winner already. `candidate` is one of
        `candidates()`, to be used in place of the best. `bundle` is a folder that `ckbuilder compile` made.
        With `wait=False` the kernels compile in the background, and the first run waits for them, and tunes.
        """
        for name, switch in (("tune", tune), ("wait", wait)):
            if not isinstance(switch, bool):
                raise ArgumentError(f"{name}: expected True or False; got {type(switch).__name__}")
        if tune + (candidate is not None) + (bundle is not None) > 1:
            raise ArgumentError("tune, candidate and bundle each decide the kernel: expected at most one; got several")
        if not isinstance(candidate, Candidate | None):
            raise ArgumentError(f"candidate: expected one of candidates(); got {type(candidate).__name__}")
        if candidate and candidate.refusal:
            raise UnsupportedProblem(f"{candidate.name} does not fit this problem: {candidate.refusal}")
        instance = Instance(
            self.problem, self._named_target, candidate, tune, None if bundle is None else Bundle(bundle)
        )
        try:
            instance._compile_ahead(wait)
        except (CompilerError, DeviceError):
            # With no target named, the arrays may yet be on the CPU, which needs nothing of the GPU's tools. If they
            # are on the GPU, the first run compiles again and raises this error.
            if self._named_target or self._target.on_host:
                raise
        return instance

    def __repr__(self) -> str:
        return f"ConvolutionBuilder({self.problem!r}, target={self.target!r})"
