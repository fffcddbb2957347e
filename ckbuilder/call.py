"""One kind of call, prepared: arguments checked, kernels chosen and loaded. Only addresses and numbers still vary."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from ckbuilder.backends import Device, Library
from ckbuilder.binding import Bound, Given
from ckbuilder.elements import Element
from ckbuilder.errors import ArgumentError
from ckbuilder.families.base import Candidate, Launch, Plan
from ckbuilder.overlap import Overlaps
from ckbuilder.targets import Target

Step = Callable[[bytes, Sequence[int], int], None]


@dataclass(frozen=True)
class Choice:
    """The candidate that was selected for a bound problem."""

    bound: Bound
    target: Target
    candidate: Candidate

    @cached_property
    def plan(self) -> Plan:
        assert self.candidate._plan is not None
        return self.candidate._plan()

    @property
    def workspace_bytes(self) -> int:
        return 0 if self.bound.is_empty else int(self.plan.workspace_bytes)


class Call:
    def __init__(
        self, choice: Choice, library: Library, device: Device, arrays: list[Given], overlaps: Overlaps | None
    ) -> None:
        self.choice, self.library, self.device = choice, library, device
        self.arrays, self.overlaps = arrays, overlaps
        bound = choice.bound
        self.is_list, self.workspace_bytes = bound.is_list, choice.workspace_bytes
        self.current_stream = library.current_stream(device)
        self.allocators = [library.allocator(shape, bound.element, device) for shape in bound.shapes]
        self._allocate_workspace = library.allocator((self.workspace_bytes,), Element.INT8, device)
        self._pack = struct.Struct(bound.work.signature.format).pack

    @cached_property
    def steps(self) -> list[Step]:
        """Loads the kernels, which compiles them if need be."""
        return [] if self.choice.bound.is_empty else [self._step(launch) for launch in self.choice.plan.launches]

    def _step(self, launch: Launch) -> Step:
        start = partial(self.device.load(launch.kernel, self.choice.target).launch, launch.blocks)
        constants, encode = launch.constants, self.device.encode
        if not launch.maps:
            return lambda head, addresses, stream: start(head + constants, stream)

        def step(head: bytes, addresses: Sequence[int], stream: int) -> None:
            maps = [encode(tensor_map, addresses[slot] + offset) for tensor_map, slot, offset in launch.maps]
            start(b"".join([head, constants, *maps]), stream)

        return step

    def check_workspace(self, workspace: Any, library: Library) -> int:
        """The address of the caller's own buffer."""
        address, size, device = library.buffer(workspace, "workspace")
        if device is not self.device:
            raise ArgumentError(f"workspace: expected an array on {self.device}, as the operands are; got {device}")
        if size < self.workspace_bytes or (self.workspace_bytes and address % 16):
            raise ArgumentError(
                f"workspace: expected at least {self.workspace_bytes} bytes at a multiple of 16; "
                f"got {size} at {address:#x}"
            )
        return address

    def launch(self, addresses: list[int], scalars: list[float], stream: int, workspace: int | None) -> None:
        """`addresses` ends with the results'."""
        steps = self.steps
        if not steps:
            return
        if workspace is None:
            workspace = 0
            if self.workspace_bytes:
                buffer = self._allocate_workspace()
                workspace = self.library.address(buffer)
                # PyTorch sets a graph's allocations aside itself. CuPy would hand this one out again.
                if self.library.name == "CuPy" and self.device.is_capturing(stream):
                    KEPT_FOR_GRAPHS.append(buffer)
        if self.is_list:
            self.device.upload(workspace, self._table(addresses), stream)
            addresses = []
        addresses.append(workspace)
        head = self._pack(*addresses, *scalars)
        for step in steps:
            step(head, addresses, stream)

    def _table(self, addresses: Sequence[int]) -> bytes:
        template, listed = self.choice.plan.table, getattr(self.choice.bound.work, "table")  # noqa: B009
        assert template is not None
        table = template.copy()
        table[:, listed.address_columns] = np.array(addresses, np.int64)[template[:, listed.address_columns]]
        return table.tobytes()


KEPT_FOR_GRAPHS: list[object] = []
"""A graph may be replayed at any time, even after its instance is gone."""
