"""Keeps the plan for a declared problem in the disk cache: selecting takes far longer than reading a kernel back."""

from hashlib import sha256

from ckbuilder import folders
from ckbuilder.backends import cache as disk
from ckbuilder.backends.code import stamps
from ckbuilder.binding import Arguments, Bound
from ckbuilder.families.base import Candidate
from ckbuilder.kernel import Kernel
from ckbuilder.problem import GroupedGemmDescriptor, Problem
from ckbuilder.selection.choice import Choice, choose
from ckbuilder.selection.stored import StoredPlan
from ckbuilder.selection.winners import may_have_winner, ranked
from ckbuilder.targets import Target

_FILES = [*folders.PACKAGE.glob("**/*.py"), *folders.COEFFICIENTS.iterdir(), *folders.KERNEL_SOURCES.glob("*.jinja")]
_RELEASE = sha256(repr(stamps(sorted(map(str, _FILES)))).encode()).digest()
"""A hash of all that a plan could depend on. It is taken on import, since an upgrade may come at any time."""


class _Entry(StoredPlan):
    kernels: dict[str, Kernel]


def cached_choice(bound: Bound, arguments: Arguments, target: Target, wanted: Candidate | None) -> Choice:
    """The `wanted` candidate if there is one, else a tuned winner, else the cost models' choice."""
    problem = bound.work.problem
    if _has_open_sizes(problem) or wanted or may_have_winner(bound.work):
        return choose(bound, target, wanted, ranked)
    key = sha256(_RELEASE + repr((problem.model_dump_json(), arguments, target)).encode()).hexdigest()
    path = disk.entry_path(key, disk.CHOICE)
    if body := disk.read_body(path):
        entry = _Entry.model_validate_json(body)
        return Choice(bound, target, entry.candidate(entry.kernels))
    choice = choose(bound, target)
    keys = {kernel: str(number) for number, kernel in enumerate(choice.kernels)}
    entry = _Entry.of(choice, keys.__getitem__, kernels={key: kernel for kernel, key in keys.items()})
    disk.write_body(path, entry.model_dump_json().encode())
    return choice


def _has_open_sizes(problem: Problem) -> bool:
    if isinstance(problem, GroupedGemmDescriptor):
        return problem.sizes is None
    return problem.batch is None or problem.input_size is None
