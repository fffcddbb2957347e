"""One kind of call, prepared: arguments checked and kernels chosen. Only addresses and numbers still vary."""

import struct
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from ckbuilder.backends import LIBRARIES, Device, Library, adopt, library_of
from ckbuilder.binding import Arguments, Given
from ckbuilder.elements import Element
from ckbuilder.errors import ArgumentError
from ckbuilder.families.base import Launch
from ckbuilder.index.work import Groups
from ckbuilder.overlap import Overlaps, check_distinct_elements
from ckbuilder.selection import Choice

Start: TypeAlias = Callable[[int, bytes, int], None]
Step: TypeAlias = tuple[Start, Launch]
Ready: TypeAlias = tuple[Start, int, bytes]

_MOST_RECENT = 64

_KEPT_FOR_GRAPHS: list[object] = []
"""Workspaces of captured calls. A graph may be replayed at any time, even after its instance is gone."""


class Call:
    def __init__(self, choice: Choice, arguments: Arguments, library: Library, device: Device) -> None:
        self.choice, self.library, self.device = choice, library, device
        self.current_stream = library.current_stream(device)
        self.workspace_bytes = int(choice.plan.workspace_bytes)
        self._arrays, results = arguments.arrays, arguments.arrays[arguments.result_slot :]
        for result in results:
            check_distinct_elements(result)
        self.overlaps = Overlaps(self._arrays, results, arguments.residuals(choice.bound.work.problem))

        bound = choice.bound
        self._is_list = bound.is_list
        self._allocators = [] if results else [library.allocator(each, bound.element, device) for each in bound.shapes]
        self._allocate_workspace = library.allocator((self.workspace_bytes,), Element.INT8, device)
        self._pack = struct.Struct(bound.work.signature.format).pack
        self._steps: list[Step] | None = None
        self._recent: dict[bytes, list[Ready]] = {}
        self._passed_workspace: Hashable = None

    @cached_property
    def _workspace_overlaps(self) -> Overlaps:
        workspace = Given("workspace", (self.workspace_bytes,), (1,), Element.INT8, len(self._arrays))
        return Overlaps([*self._arrays, workspace], [workspace], set())

    def check_workspace(self, workspace: Any, addresses: list[int]) -> int:
        """The address of the caller's own buffer."""
        workspace = adopt(workspace, "workspace")
        library = library_of(workspace, "workspace")
        address, key = library.inspect(workspace)
        if (key, address & 15) != self._passed_workspace:
            _, size, device = library.buffer(workspace, "workspace")
            if device is not self.device:
                raise ArgumentError(f"workspace: expected an array on {self.device}, as the operands are; got {device}")
            if size < self.workspace_bytes or (self.workspace_bytes and address % 16):
                raise ArgumentError(
                    f"workspace: expected at least {self.workspace_bytes} bytes at a multiple of 16; "
                    f"got {size} at {address:#x}"
                )
            self._passed_workspace = key, address & 15
        self._workspace_overlaps.check([*addresses, address])
        return address

    def launch(self, addresses: list[int], numbers: list[float], out: Any, workspace: int | None, stream: int) -> Any:
        """Returns the result. All that can fail for want of a compiler or of memory comes before the first launch."""
        steps, result = self._steps or self._load(), out
        if out is None:
            if self._is_list:
                result = [allocate() for allocate in self._allocators]
                addresses += map(self.library.address, result)
            else:
                result = self._allocators[0]()
                addresses.append(self.library.address(result))
        if not steps:
            return result
        if workspace is None and self.workspace_bytes:
            buffer = self._new_workspace(stream)
            workspace = self.library.address(buffer)
        if self._is_list:
            self.device.upload(workspace or 0, self._table(addresses), stream)
            addresses = []
        addresses.append(workspace or 0)
        head = self._pack(*addresses, *numbers)
        for start, blocks, parameters in self._recent.get(head) or self._complete(steps, head, addresses):
            start(blocks, parameters, stream)
        if out is not None:
            for array in out if self._is_list else (out,):
                if library := LIBRARIES.get(type(array)):
                    library.mark_written(array)
        return result

    def _complete(self, steps: list[Step], head: bytes, addresses: list[int]) -> list[Ready]:
        """Tensor maps hold addresses and are slow to make, but allocators hand out the same few addresses again."""
        ready = []
        for start, launch in steps:
            maps = [self.device.encode(each, addresses[slot] + offset) for each, slot, offset in launch.maps]
            ready.append((start, launch.blocks, b"".join([head, launch.constants, *maps])))
        if len(self._recent) * len(steps) >= _MOST_RECENT:
            self._recent.clear()
        self._recent[head] = ready
        return ready

    def _load(self) -> list[Step]:
        """Compiles the kernels if need be."""
        functions = {kernel: self.device.load(kernel, self.choice.target) for kernel in self.choice.kernels}
        self._steps = [(functions[launch.kernel].launch, launch) for launch in self.choice.plan.launches]
        return self._steps

    def _new_workspace(self, stream: int) -> Any:
        buffer = self._allocate_workspace()
        # PyTorch sets a graph's allocations aside itself. CuPy would hand this one out again.
        if self.library.name == "CuPy" and self.device.is_capturing(stream):
            _KEPT_FOR_GRAPHS.append(buffer)
        return buffer

    def _table(self, addresses: Sequence[int]) -> bytes:
        """The plan's table of groups, with addresses in place of their slots."""
        template, work = self.choice.plan.table, self.choice.bound.work
        assert template is not None and isinstance(work, Groups) and work.table is not None
        table, columns = template.copy(), work.table.address_columns
        table[:, columns] = np.array(addresses, np.int64)[template[:, columns]]
        return table.tobytes()
