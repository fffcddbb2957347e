"""Keeps the choice for a declared problem in the disk cache: selecting takes far longer than reading a kernel back."""

import copyreg
import io
import pickle
from dataclasses import replace
from hashlib import sha256

from ckbuilder import folders
from ckbuilder.backends import cache as disk
from ckbuilder.backends.code import stamps
from ckbuilder.binding import Bound
from ckbuilder.index.values import Dynamic
from ckbuilder.selection import Choice, choose
from ckbuilder.targets import Target
from ckbuilder.tuning.winners import may_have_winner, ranked

_FILES = [*folders.PACKAGE.glob("**/*.py"), *folders.KERNEL_SOURCES.glob("*.jinja")]
_RELEASE = sha256(repr(stamps(sorted(map(str, _FILES)))).encode()).digest()
"""Of all that a plan could depend on. It is taken on import, since an upgrade may come under a running process."""


class _Pickler(pickle.Pickler):
    dispatch_table = copyreg.dispatch_table | {Dynamic: lambda number: (int, (int(number),))}


def choose_declared(bound: Bound, target: Target) -> Choice:
    """`bound` is for dense arrays of the problem's sizes, so that the problem says all there is to it."""
    if may_have_winner(bound.work):
        return choose(bound, target, ranking=ranked)
    key = sha256(_RELEASE + repr((bound.work.problem.model_dump_json(), target)).encode()).hexdigest()
    path = disk.entry_path(key, disk.CHOICE)
    if body := disk.read_body(path):  # It is as trusted as the executable code beside it.
        candidate, plan = pickle.loads(body)
        return Choice(bound, target, replace(candidate, _plan=lambda: plan))
    choice, file = choose(bound, target), io.BytesIO()
    _Pickler(file).dump((replace(choice.candidate, _plan=None), choice.plan))
    # Listing the cache takes longer than selecting, and these entries are small: one in sixteen does it.
    disk.write_body(path, file.getvalue(), evicts=key.startswith("0"))
    return choice
