"""A call prepared for one signature: its arguments are checked and its kernels chosen. Addresses and numbers vary."""

import ctypes
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ckbuilder.backends import LIBRARIES, MAX_STREAMS, Device, Function, Library, Start, keep_for_graph, library_of
from ckbuilder.binding import Arguments, Given
from ckbuilder.binding.arguments import Shape, arrays_in, written_names
from ckbuilder.bounded import put_bounded
from ckbuilder.elements import Element
from ckbuilder.errors import ArgumentError
from ckbuilder.index.dynamic import concrete
from ckbuilder.index.work import Groups
from ckbuilder.runtime.overlap import Overlaps, check_distinct_elements
from ckbuilder.selection import Choice

LoadedLaunch: TypeAlias = tuple[Function, int, bytes, list[tuple[int, int, int]]]
"""A launch's function, blocks and parameters; and for each tensor map, its first word, its slot and its offset."""
BoundLaunches: TypeAlias = tuple[list[Start], list[tuple[memoryview, list[tuple[int, int, int]]]], list[int]]
"""The launches bound to one stream; for each its parameter buffer as 64-bit words and its tensor maps; and the
addresses that those hold."""


class Call:
    def __init__(self, choice: Choice, arguments: Arguments, library: Library, device: Device) -> None:
        self.choice, self.library, self.device = choice, library, device
        """A `resized` call keeps the choice, whose kernels are its own but whose sizes are not."""
        self.current_stream = library.current_stream(device)
        bound = choice.bound
        self._is_list, self._head = bound.is_list, struct.Struct(bound.work.signature.format)
        self._first_arrays, self._result_slot = arguments.arrays, arguments.result_slot
        self._residuals = arguments.residuals(bound.work.problem)
        written = (arguments.named[name] for name in written_names(bound.work.problem))
        self._written_slots = [given.slot for each in written for given in arrays_in(each)]
        self._functions: list[Function] = []
        self._latest_maps: dict[tuple[int, int], tuple[Any, bytes]] = {}
        self._is_empty = bound.is_empty
        self._elements = [bound.element] * (len(bound.shapes) - len(bound.further)) + [*bound.further]
        self._set_sizes(arguments.sizes, *concrete((bound.shapes, choice.plan.sizes)))

    def resized(self, sizes: list[int], shapes: Sequence[Shape], plan_sizes: tuple[Any, ...]) -> "Call":
        """The call for other `Arguments.sizes` of the same class. It shares the loaded kernels."""
        call = object.__new__(Call)
        call.__dict__ = self.__dict__.copy()
        call._set_sizes(sizes, shapes, plan_sizes)
        return call

    def _set_sizes(self, sizes: list[int], shapes: Sequence[Shape], plan_sizes: tuple[Any, ...]) -> None:
        self._sizes, self._shapes = sizes, shapes
        self.workspace_bytes: int
        self._launch_sizes, self.workspace_bytes = plan_sizes
        # The rest is made on first use: a size that comes only once should pay for no more than it needs.
        self._allocators: list[Callable[[], Any]] = []
        self._allocate_workspace: Callable[[], Any] | None = None
        self._loaded: list[LoadedLaunch] = []
        self._bound: dict[int, BoundLaunches] = {}
        self._overlaps: Overlaps | None = None
        self._workspace_overlaps: Overlaps | None = None
        self._passed_workspace: Hashable = None

    @property
    def is_loaded(self) -> bool:
        """Whether its kernels are on the device."""
        return bool(self._functions)

    def load(self) -> None:
        """Puts them there, and first compiles them if need be."""
        if not self._functions:
            functions = self.device.load_all(self.choice.kernels, self.choice.target)
            self._functions[:] = [functions[launch.kernel] for launch in self.choice.plan.launches]

    @property
    def allocators(self) -> list[Callable[[], Any]]:
        """Each makes a new array for one of the results."""
        if not self._allocators:
            pairs = zip(self._shapes, self._elements, strict=True)
            self._allocators = [self.library.allocator(shape, element, self.device) for shape, element in pairs]
        return self._allocators

    def _arrays(self) -> list[Given]:
        sizes = iter(self._sizes)
        return [given.with_sizes(sizes) for given in self._first_arrays]

    def check_out(self, addresses: list[int]) -> None:
        """Checks that the results which the caller passed overlap neither themselves nor anything else."""
        if self._overlaps is None:
            arrays = self._arrays()
            results = [*(arrays[slot] for slot in self._written_slots), *arrays[self._result_slot :]]
            for result in results:
                check_distinct_elements(result)
            self._overlaps = Overlaps(arrays, results, self._residuals)
        self._overlaps.check(addresses)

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
        if self._workspace_overlaps is None:
            given = Given("workspace", (self.workspace_bytes,), (1,), Element.INT8, len(self._first_arrays))
            self._workspace_overlaps = Overlaps([*self._arrays(), given], [given], set())
        self._workspace_overlaps.check([*addresses, address])
        return address

    def run(self, addresses: list[int], numbers: list[float], out: Any, workspace: int | None, stream: int) -> Any:
        """Launches into `out`, and into new arrays for the results that it lacks. Returns the results."""
        given = () if out is None else out if isinstance(out, (list, tuple)) else (out,)
        results = [*given]
        if len(given) < len(self._shapes):
            for allocate in self.allocators[len(given) :]:
                results.append(array := allocate())
                addresses.append(self.library.address(array))
        self.launch(addresses, numbers, workspace, stream)
        for array in given:
            if library := LIBRARIES.get(type(array)):
                library.mark_written(array)
        if self._is_list:
            return given or results
        return results[0] if len(results) == 1 else tuple(results)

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
        starts, parameters, written = bound = bound or self._bind(addresses, stream)
        if numbers or addresses != written:  # A caching allocator gives a model's arrays the same places in each step.
            for words, maps in parameters:
                self._head.pack_into(words, 0, *addresses, *numbers)
                for word, slot, offset in maps:
                    words[word] = addresses[slot] + offset
            written[:] = addresses
        if table:
            self.device.upload(workspace, table, stream)
        self.device.submit(starts)
        if len(self._bound) < MAX_STREAMS:
            self._bound[stream] = bound
        else:
            put_bounded(self._bound, stream, bound, MAX_STREAMS)

    def _bind(self, addresses: list[int], stream: int) -> BoundLaunches:
        starts, parameters = [], []
        for function, blocks, blank, maps in self._loaded or self._lay_out(addresses):
            buffer = (ctypes.c_char * len(blank)).from_buffer_copy(blank)
            starts.append(function.bind(blocks, buffer, stream))
            parameters.append((memoryview(buffer).cast("B").cast("Q"), maps))
        return starts, parameters, []

    def _lay_out(self, addresses: list[int]) -> list[LoadedLaunch]:
        """Each launch with its parameters."""
        self.load()
        launches, loaded = self.choice.plan.launches, []
        for i, (constants, blocks, map_sizes) in enumerate(self._launch_sizes):
            if not blocks:
                continue
            blank, maps = bytes(self._head.size) + constants, []
            for j, (sizes, offset) in enumerate(map_sizes):
                tensor_map, slot, _ = launches[i].maps[j]
                maps.append((len(blank) // 8, slot, offset))
                # The driver is slow to encode a tensor map, and the weight's stays the same for all sizes.
                latest = self._latest_maps.get((i, j))
                if latest is None or latest[0] != sizes:
                    descriptor = self.device.encode(tensor_map.resized(sizes), addresses[slot] + offset)
                    latest = self._latest_maps[i, j] = sizes, descriptor
                blank += latest[1]
            loaded.append((self._functions[i], blocks, blank, maps))
        self._loaded = loaded
        return loaded

    def _new_workspace(self, stream: int) -> Any:
        if self._allocate_workspace is None:
            self._allocate_workspace = self.library.allocator((self.workspace_bytes,), Element.INT8, self.device)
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
