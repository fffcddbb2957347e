"""The disk cache of code objects, and of the kernels chosen for declared problems.

An entry is one file, named by its key: a SHA-256 of the key and the rest, and then its body. That of a code object is
a line of JSON with the resources, and the binary.

Entries appear by rename and there are no locks, so no process can block another. The cache only saves time: an entry
that is in any way doubtful is a miss, and one that cannot be written is dropped.
"""

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from ckbuilder.backends.code import CodeObject, Resources
from ckbuilder.folders import cache_folder

FORMAT = 1
LIMIT_BYTES = 1 << 30
KERNEL, CHOICE = ".ckb", ".ckb-choice"
_CHECKSUM_BYTES = 32
_LISTINGS_PER_FILL = 256
"""How often the cache is listed, on average, while `LIMIT_BYTES` are written."""


@dataclass(frozen=True)
class CacheInfo:
    folder: Path
    entries: int
    """How many kernels are cached. Stored choices count towards `bytes` only."""
    bytes: int
    limit_bytes: int


def _entry_folder() -> Path:
    return cache_folder() / "kernels"


def entry_path(key: str, suffix: str = KERNEL) -> Path:
    return _entry_folder() / f"{key}{suffix}"


def _checksum(path: Path, body: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + body).digest()


def read_body(path: Path) -> bytes | None:
    """The entry's body, or None if the entry is missing, damaged, or could have been written by another user."""
    try:
        status = path.lstat()
        if status.st_uid != os.geteuid() or status.st_mode & 0o022 or not status.st_size:
            return None
        data = path.read_bytes()
    except OSError:
        return None
    body = data[_CHECKSUM_BYTES:]
    if data[:_CHECKSUM_BYTES] != _checksum(path, body):
        return None
    with suppress(OSError):
        os.utime(path)  # Eviction goes by the last use.
    return body


def read(path: Path) -> CodeObject | None:
    if (body := read_body(path)) is None:
        return None
    resources, _, binary = body.partition(b"\n")
    return CodeObject(binary, Resources(**json.loads(resources)))


def write(path: Path, code: CodeObject) -> None:
    write_body(path, json.dumps(asdict(code.resources)).encode() + b"\n" + code.binary)


def write_body(path: Path, body: bytes) -> None:
    """Store an entry if the disk allows it, and evict the least recently used ones past the limit."""
    checksum = _checksum(path, body)
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # With the entries' suffix, what a killed writer leaves is counted and evicted like them.
        descriptor, partial = tempfile.mkstemp(dir=path.parent, prefix="partial-", suffix=path.suffix)
        try:
            with open(descriptor, "wb") as file:
                file.write(checksum + body)
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)
        # Listing the cache is slow, so a write does it with a chance in proportion to its size. The checksum serves
        # as the random number, and processes need share no count.
        if int.from_bytes(checksum) % LIMIT_BYTES < len(body) * _LISTINGS_PER_FILL:
            _shrink(path.parent, LIMIT_BYTES)


def _entries(folder: Path) -> list[tuple[int, int, Path]]:
    """The time of last use, size and path of each entry, oldest first."""
    entries = []
    for path in folder.glob(f"*{KERNEL}*"):
        with suppress(FileNotFoundError):  # Another process evicted it.
            status = path.lstat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    return sorted(entries)


def _shrink(folder: Path, limit: int) -> None:
    entries = _entries(folder)
    total = sum(size for _, size, _ in entries)
    for _, size, path in entries:
        if total <= limit:
            break
        path.unlink(missing_ok=True)
        total -= size


def cache_info() -> CacheInfo:
    """Where compiled kernels are kept, and how much room they take."""
    entries = _entries(_entry_folder())
    kernels = sum(path.suffix == KERNEL for _, _, path in entries)
    return CacheInfo(_entry_folder(), kernels, sum(size for _, size, _ in entries), LIMIT_BYTES)


def clear_cache() -> None:
    """Delete every entry from the disk, and nothing else. Raises OSError if the disk refuses."""
    for _, _, path in _entries(_entry_folder()):
        path.unlink(missing_ok=True)
