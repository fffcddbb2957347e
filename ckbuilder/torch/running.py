"""Moves batch norms' running statistics towards their batches'. Any number of norms takes three launches."""

from collections.abc import Sequence
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor

Update: TypeAlias = tuple[Sequence[Tensor], Tensor, Tensor, int, Any]
"""The running mean and variance; the batch's mean and biased variance; the values in each; and the momentum."""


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
            move_statistics(self.statistics)
        if self._counters:
            torch._foreach_add_(self._counters, 1)


def move_statistics(updates: Sequence[Update]) -> None:
    buffers, means, biased, counts, momenta = zip(*updates, strict=True)
    variances = torch._foreach_mul(biased, [count / (count - 1) for count in counts])
    olds, news, weights = [], [], []
    for running, *batch, momentum in zip(buffers, means, variances, momenta, strict=True):
        for old, new in zip(running, batch, strict=True):
            # Like PyTorch's own update, one through `data` is no change to a tensor that autograd has saved.
            if old.dtype is torch.float32:
                olds.append(old.data)
                news.append(new)
                weights.append(momentum)
            else:
                old.data.copy_(old.float().lerp(new, momentum))
    if olds:
        torch._foreach_lerp_(olds, news, weights)
