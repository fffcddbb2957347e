"""A call prepared for one signature: its arguments are checked and its kernels chosen. Addresses and numbers vary."""

import ctypes
import struct
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from ckbuilder.backends import LIBRARIES, MAX_STREAMS, Device, Function, Library, Start, keep_for_graph, library_of
from ckbuilder.binding import Arguments, Given
from ckbuilder.bounded import put_bounded
from ckbuilder.elements import Element
from ckbuilder.errors import ArgumentError
from ckbuilder.index.work import Groups
from ckbuilder.runtime.overlap import Overlaps, check_distinct_elements
from ckbuilder.selection import Choice

LoadedLaunch: TypeAlias = tuple[Function, int, bytes, list[tuple[int, int, int]]]
"""A launch's function, blocks and parameters; and for each tensor map, its first word, its slot and its offset."""
BoundLaunches: TypeAlias = tuple[list[Start], list[tuple[memoryview, list[tuple[int, int, int]]]]]
"""The launches bound to one stream, and for each its parameter buffer as 64-bit words and its tensor maps."""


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
        self._head = struct.Struct(bound.work.signature.format)
        self._loaded: list[LoadedLaunch] = []
        self._bound: dict[int, BoundLaunches] = {}
        self._is_empty = not any(launch.blocks for launch in choice.plan.launches)
        self._passed_workspace: Hashable = None

    @cached_property
    def _workspace_overlaps(self) -> Overlaps:
        workspace = Given("workspace", (self.workspace_bytes,), (1,), Element.INT8, len(self._arrays))
        return Overlaps([*self._arrays, workspace], [workspace], set())

    def check_workspace(self, workspace: Any, addresses: list[int]) -> int:
        """Checks the workspace that the caller passed, and returns its address."""
        library = library_of(workspace, "workspace")
        address, key = library.inspect(workspace)
        if key is None or key != self._passed_workspace:
            _, size, device = library.buffer(workspace, "workspace")
            if device is not self.device:
                raise ArgumentError(f"workspace: expected an array on {self.device}, as the operands are; got {device}")
            if size < self.workspace_bytes or (self.workspace_bytes and address % 16):
                raise ArgumentError(
                    f"workspace: expected at least {self.workspace_bytes} bytes at a multiple of 16; "
                    f"got {size} at {address:#x}"
                )
            self._passed_workspace = key
        self._workspace_overlaps.check([*addresses, address])
        return address

    def run(self, addresses: list[int], numbers: list[float], out: Any, workspace: int | None, stream: int) -> Any:
        """Launches into `out`, or into a new result, and returns that."""
        if out is not None:
            self.launch(addresses, numbers, workspace, stream)
            for array in out if self._is_list else (out,):
                if library := LIBRARIES.get(type(array)):
                    library.mark_written(array)
            return out
        if self._is_list:
            out = [allocate() for allocate in self._allocators]
            addresses += map(self.library.address, out)
        else:
            out = self._allocators[0]()
            addresses.append(self.library.address(out))
        self.launch(addresses, numbers, workspace, stream)
        return out

    def launch(self, addresses: list[int], numbers: Sequence[float], workspace: int | None, stream: int) -> None:
        """`addresses` end with the results'. If compiling or allocating fails, nothing has been written."""
        if self._is_empty:
            return
        if workspace is None:
            workspace = 0
            if self.workspace_bytes:
                buffer = self._new_workspace(stream)
                workspace = self.library.address(buffer)
        table = b""
        if self._is_list:
            table, addresses = self._table(addresses), []
        addresses = [*addresses, workspace]
        # The entry is removed while in use, so that another thread binds parameter buffers of its own. They can be
        # reused at once, because the runtime copies parameters as it launches.
        bound = self._bound.pop(stream, None)
        starts, parameters = bound = bound or self._bind(addresses, stream)
        for words, maps in parameters:
            self._head.pack_into(words, 0, *addresses, *numbers)
            for word, slot, offset in maps:
                words[word] = addresses[slot] + offset
        if table:
            self.device.upload(workspace, table, stream)
        self.device.submit(starts)
        if len(self._bound) < MAX_STREAMS:
            self._bound[stream] = bound
        else:
            put_bounded(self._bound, stream, bound, MAX_STREAMS)

    def _bind(self, addresses: list[int], stream: int) -> BoundLaunches:
        starts, parameters = [], []
        for function, blocks, blank, maps in self._loaded or self._load(addresses):
            buffer = ctypes.create_string_buffer(blank, len(blank))
            starts.append(function.bind(blocks, buffer, stream))
            parameters.append((memoryview(buffer).cast("B").cast("Q"), maps))
        return starts, parameters

    def _load(self, addresses: list[int]) -> list[LoadedLaunch]:
        """Compiles the kernels if need be. The driver is slow to encode a tensor map, so it does that only once."""
        device, loaded = self.device, []
        functions = device.load_all(self.choice.kernels, self.choice.target)
        for launch in self.choice.plan.launches:
            if launch.blocks:
                blank, maps = bytes(self._head.size) + launch.constants, []
                for tensor_map, slot, offset in launch.maps:
                    maps.append((len(blank) // 8, slot, offset))
                    blank += device.encode(tensor_map, addresses[slot] + offset)
                loaded.append((functions[launch.kernel], launch.blocks, blank, maps))
        self._loaded = loaded
        return loaded

    def _new_workspace(self, stream: int) -> Any:
        buffer = self._allocate_workspace()
        # PyTorch keeps a graph's allocations in a private pool. CuPy would reuse this buffer while the graph lives.
        if self.library.name == "CuPy" and self.device.is_capturing(stream):
            keep_for_graph(buffer)
        return buffer

    def _table(self, addresses: Sequence[int]) -> bytes:
        """The plan's table of groups, with addresses in place of their slots."""
        template, work = self.choice.plan.table, self.choice.bound.work
        assert template is not None and isinstance(work, Groups) and work.table is not None
        table, columns = template.copy(), work.table.address_columns
        table[:, columns] = np.array(addresses, np.int64)[template[:, columns]]
        return table.tobytes()
