"""Moves batch norms' running statistics towards their batches'. Any number of norms takes three launches."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor


class Update(NamedTuple):
    running: Sequence[Tensor]
    """The mean and the variance."""
    mean: Tensor
    variance: Tensor
    """The batch's, which is biased."""
    values: int
    """How many each was taken over."""
    momentum: float


class Updates:
    """Collects updates of different buffers, and makes them on exit.

    It does so after an exception too, since that is how a checkpoint ends its second forward pass.
    """

    def __init__(self) -> None:
        self.statistics: list[Update] = []
        self._counters: list[Tensor] = []

    def increment(self, counter: Tensor) -> None:
        self._counters.append(counter)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.statistics:
            _move(self.statistics)
        if self._counters:
            torch._foreach_add_(self._counters, 1)


def _move(updates: Sequence[Update]) -> None:
    corrections = [each.values / (each.values - 1) for each in updates]
    olds, news, momenta = [], [], []
    for update, variance in zip(updates, torch._foreach_mul([x.variance for x in updates], corrections), strict=True):
        for old, new in zip(update.running, (update.mean, variance), strict=True):
            # Like PyTorch's own update, one through `data` is no change to a tensor that autograd has saved.
            if old.dtype is torch.float32:
                olds.append(old.data)
                news.append(new)
                momenta.append(update.momentum)
            else:
                old.data.copy_(old.float().lerp(new, update.momentum))
    if olds:
        torch._foreach_lerp_(olds, news, momenta)
