"""Bounds the in-memory caches that lie on the path of every call. They are plain dicts, for the speed of a look-up."""

from contextlib import suppress
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


def put_bounded(cache: dict[K, V], key: K, value: V, limit: int) -> None:
    """Adds an entry, and drops the oldest ones until at most `limit` are left."""
    cache[key] = value
    while len(cache) > limit:
        with suppress(RuntimeError, StopIteration):  # Another thread has changed the cache meanwhile.
            cache.pop(next(iter(cache)), None)
