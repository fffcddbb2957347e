"""The emulator as a device. All above `Device` is the library's own: selection, parameters, tables and launches."""

from collections import Counter

from amd.emulator import code_object
from amd.emulator.dispatch import Dispatch
from ckbuilder.backends import CPU, Device, Function
from ckbuilder.backends.gpu import grid
from ckbuilder.targets import parse_target


class _EmulatedFunction(Function):
    def bind(self, blocks, parameters, stream):
        return lambda: self.device.dispatch(self, blocks, bytes(parameters))


class EmulatedGpu(Device):
    def __init__(self, alu, arch, compile_for):
        super().__init__("hip", 0)
        self._alu, self._arch, self._compile_for = alu, arch, compile_for
        self.arrays = []
        """The arrays that kernels may touch."""
        self.executed = Counter()
        """How often a wave has executed each mnemonic."""

    @property
    def target(self):
        return parse_target(self._arch)

    def load_all(self, kernels, target):
        return {kernel: self._load(kernel, self._compile_for(kernel, target.name)) for kernel in kernels}

    def _load(self, kernel, code):
        return _EmulatedFunction(kernel, code, self)

    def submit(self, starts):
        CPU.submit(starts)

    def upload(self, address, data, stream):
        CPU.upload(address, data, stream)

    def dispatch(self, function, blocks, parameters):
        loaded = code_object.load(function.code.binary, function.kernel.entry)
        launch = Dispatch(self._alu, loaded, self._arch, function.kernel.threads, parameters, self.arrays)
        self.executed += launch.run(grid(blocks))
