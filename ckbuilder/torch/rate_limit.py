"""Limits the host time that goes to kernels which are not ready, so that no step is held up by much."""

import time
from collections.abc import Callable

_SHARE = 1 / 3
_BURST_SECONDS = 0.03


class RateLimit:
    """A token bucket of seconds. It fills with a share of the time that passes, and holds or owes one burst."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._seconds, self._filled_at = clock, _BURST_SECONDS, clock()

    def attempt(self, start: Callable[[], bool]) -> bool:
        """What `start` says, or False if there is no time for it now. Only an attempt that fails is paid for."""
        began = self._clock()
        self._seconds = min(self._seconds + _SHARE * (began - self._filled_at), _BURST_SECONDS)
        self._filled_at = began
        if self._seconds <= 0:
            return False
        if start():
            return True
        # A pause that is not the attempt's own, such as a garbage collection, must not keep finished kernels waiting.
        self._seconds = max(self._seconds - (self._clock() - began), -_BURST_SECONDS)
        return False
