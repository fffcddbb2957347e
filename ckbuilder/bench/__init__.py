"""Timing our kernels beside PyTorch's and the hardware's floor.

`benchmark` takes a whole set. To compare several instances of one problem:

    layer = Layer(problem)
    peer = layer.time_peer()
    for instance in instances:
        print(layer.check(instance) or peer / layer.time(instance))
"""

from ckbuilder.bench.layer import Layer
from ckbuilder.bench.rows import Row, Summary, summarise
from ckbuilder.bench.selection import select, vary
from ckbuilder.bench.suite import benchmark, in_parallel
from ckbuilder.reference.timing import rotate, time_calls, time_run

__all__ = [
    "Layer",
    "Row",
    "Summary",
    "benchmark",
    "in_parallel",
    "rotate",
    "select",
    "summarise",
    "time_calls",
    "time_run",
    "vary",
]
