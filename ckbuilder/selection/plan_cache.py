"""Plans once for a class of sizes, and keeps that plan in the disk cache.

A class is all the sizes for which binding, selection and planning take the same branches. Its plan is made on symbolic
sizes (`index/trace.py`), so it comes with a function that gives the launches' numbers for any sizes in the class, and
None for all others. That is exactly what planning afresh would give, so no result depends on which size came first.
"""

from dataclasses import dataclass, field, replace
from hashlib import sha256
from importlib.util import MAGIC_NUMBER
from itertools import count
from pathlib import Path

from ckbuilder import folders
from ckbuilder.backends import cache as disk
from ckbuilder.backends.code import stamps
from ckbuilder.binding import Arguments, Bound, bind
from ckbuilder.bounded import put_bounded
from ckbuilder.families.base import Candidate
from ckbuilder.families.common.coefficients import coefficients_digest
from ckbuilder.index.dynamic import Dynamic, traced
from ckbuilder.index.trace import Replay, Trace, compile_replay, load_replay
from ckbuilder.kernel import Kernel
from ckbuilder.problem import Problem
from ckbuilder.selection.choice import Choice, choose
from ckbuilder.selection.keys import key_of
from ckbuilder.selection.stored import StoredPlan
from ckbuilder.selection.winners import has_lines, lines_for, ranked
from ckbuilder.targets import Target

MAX_CLASSES = 64
"""The classes that are kept for one problem and one kind of arguments, on disk and by an instance."""

_FILES = [*folders.PACKAGE.glob("**/*.py"), *folders.KERNEL_SOURCES.glob("*.jinja")]
_RELEASE = sha256(MAGIC_NUMBER + repr(stamps(sorted(map(str, _FILES)))).encode()).digest()
"""A hash of all that a plan could depend on. It is taken on import, since an upgrade may come at any time."""

_MAX_FROM_WORKERS = 256
_FROM_WORKERS: dict[Path, tuple[bytes]] = {}


class _ClassPlan(StoredPlan):
    """The plan for the sizes that were traced."""

    kernels: dict[str, Kernel]


@dataclass(frozen=True)
class ClassEntry:
    """The cache's entry for one problem and one kind of arguments, and a call whose class is wanted from it.

    The entry has a record for each class, the latest first: the traced function's bytecode in hex, and the plan's JSON.
    """

    path: Path
    problem: Problem = field(compare=False)
    arguments: Arguments = field(compare=False)
    target: Target = field(compare=False)
    wanted: Candidate | None = field(compare=False)
    sizes: tuple[int, ...]

    @staticmethod
    def of(problem: Problem, arguments: Arguments, target: Target, wanted: Candidate | None) -> "ClassEntry":
        is_list = isinstance(arguments.operands[0], list)
        sizes = () if is_list else tuple(arguments.sizes)
        kind = arguments if is_list else arguments.with_sizes([0] * len(sizes))
        requested: object = []
        if wanted:
            requested = wanted.family, sorted(wanted.settings.items())
        elif has_lines():
            requested = lines_for(key_of(bind(problem, target.fp8, arguments).work))
        inputs = problem.model_dump_json(), kind, target, coefficients_digest(target), requested
        key = sha256(_RELEASE + repr(inputs).encode()).hexdigest()
        return ClassEntry(disk.entry_path(key, disk.CHOICE), problem, arguments, target, wanted, sizes)

    def _records(self) -> list[bytes]:
        return body.split(b"\0\0") if (body := disk.read_body(self.path)) else []

    def find(self) -> bytes | None:
        """The record whose guards the sizes pass."""
        records = [*_FROM_WORKERS.get(self.path, ()), *self._records()]
        return next((each for each in records if _replay_of(each)(*self.sizes)), None)

    def plan(self) -> bytes:
        """Makes that record, and adds it to the entry."""
        record = _plan_class(self.problem, self.arguments, self.sizes, self.target, self.wanted)
        disk.write_body(self.path, b"\0\0".join([record, *self._records()][:MAX_CLASSES]))
        return record

    def remember(self, record: bytes) -> None:
        """Keeps a record that another process has made, in case the disk does not."""
        put_bounded(_FROM_WORKERS, self.path, (record,), _MAX_FROM_WORKERS)


def choose_for_class(
    bound: Bound, arguments: Arguments, target: Target, wanted: Candidate | None
) -> tuple[Choice, Replay | None]:
    """The `wanted` candidate if there is one, else a tuned winner, else the cost models' choice.

    With it comes the function from `Arguments.sizes` to the results' shapes and `Plan.sizes`. Lists of groups have
    none, since their plan holds a table of all their sizes.
    """
    problem = bound.work.problem
    if bound.is_list and (bound.is_empty or not getattr(problem, "sizes", None)):
        return choose(bound, target, wanted, ranked), None
    entry = ClassEntry.of(problem, arguments, target, wanted)
    record, sizes = entry.find() or entry.plan(), entry.sizes

    replay, stored = _replay_of(record), _plan_of(record)
    _, plan_sizes = replay(*sizes)
    candidate = stored.candidate(stored.kernels)
    plan = Choice(bound, target, candidate).plan.resized(plan_sizes)
    return Choice(bound, target, replace(candidate, _plan=lambda: plan)), None if bound.is_list else replay


def kernels_of(record: bytes) -> list[Kernel]:
    return list(_plan_of(record).kernels.values())


def _plan_of(record: bytes) -> _ClassPlan:
    return _ClassPlan.model_validate_json(record.partition(b"\0")[2])


def _replay_of(record: bytes) -> Replay:
    """The bytecode is as trusted as the executable code that lies beside it in the cache."""
    return load_replay(bytes.fromhex(record.partition(b"\0")[0].decode()))


def _plan_class(
    problem: Problem, arguments: Arguments, sizes: tuple[int, ...], target: Target, wanted: Candidate | None
) -> bytes:
    trace = Trace()
    if sizes:
        arguments = arguments.with_sizes([Dynamic(size, "size", trace.size()) for size in sizes])
    bound = bind(problem, target.fp8, arguments)
    for given in arguments.arrays:  # Later calls skip the reader's checks, so this one has to become a guard.
        given.check_limit()
    choice = choose(bound, target, wanted, ranked)
    source = trace.source(traced((bound.shapes, choice.plan.sizes)))

    keys = dict(zip(choice.kernels, map(str, count()), strict=False))
    stored = _ClassPlan.of(choice, keys.__getitem__, kernels={key: kernel for kernel, key in keys.items()})
    return f"{compile_replay(source).hex()}\0{stored.model_dump_json()}".encode()
