"""One problem's inputs, peer and floor, against which any number of instances can be checked and timed."""

from functools import cached_property
from importlib.util import find_spec
from typing import Any

from ckbuilder.backends import current_device
from ckbuilder.bench.floor import copy_rate, matmul_rate, work
from ckbuilder.bench.peer import Peer, is_fused, make_peer, peer_settings
from ckbuilder.errors import DeviceError
from ckbuilder.problem import DataType, Problem
from ckbuilder.reference import TorchArrays, make_case
from ckbuilder.reference.timing import rotate, time_calls, time_run
from ckbuilder.targets import Target, parse_target
from ckbuilder.tuning.declared import usual_form

# One unit in the last place of the 16-bit types; for fp32, room for a peer's Winograd or FFT algorithm.
_AGREEMENT = {DataType.BF16: 2.0**-7, DataType.FP16: 2.0**-10, DataType.FP32: 2.0**-14}


def resolve(target: str | None) -> Target:
    """The named target, or else the current device's."""
    return current_device().target if target is None else parse_target(target)


def peer_arrays(target: Target) -> TorchArrays:
    if find_spec("torch") is None:
        raise DeviceError("the benchmark's peer is PyTorch, which is not installed; `ckbuilder run` times without it")
    arrays = TorchArrays("cpu" if target.on_host else "cuda")
    if arrays.on_gpu and not arrays.xp.cuda.is_available():
        raise DeviceError(f"target: timing {target.name} needs that GPU and a PyTorch built for it; PyTorch sees none")
    return arrays


class Layer:
    """All times are in microseconds."""

    def __init__(self, problem: Problem, target: str | None = None) -> None:
        self.target = resolved = resolve(target)
        self.problem, self.arrays = problem, peer_arrays(resolved)
        self.case = make_case(problem, resolved.name, arrays=self.arrays, form=usual_form(problem))
        self.flop, self.bytes = work(problem)
        self.bytes += self.case.arguments["residual"].nbytes if is_fused(problem) else 0
        self._tf32 = bool(getattr(getattr(problem, "implementation", None), "tf32", False))
        self._peer_result: list[Any] | None = None
        self.judge = ""
        """What decided the latest check."""

    @property
    def copy_rate(self) -> float:
        return copy_rate(self.arrays.device)

    @property
    def matmul_rate(self) -> float:
        return matmul_rate(self.arrays.device, self.problem.dtype, self._tf32)

    @property
    def floor(self) -> float:
        return max(self.flop / self.matmul_rate if self.flop else 0.0, self.bytes / self.copy_rate)

    @property
    def is_plain(self) -> bool:
        """Whether the peer computes all of the problem."""
        fields = ("a_op", "b_op") if is_fused(self.problem) else ("a_op", "b_op", "epilogue")
        expressions = (getattr(self.problem, field, None) for field in fields)
        return not any(expressions) and self.problem.result_dtype is self.problem.dtype

    def time_peer(self) -> float | None:
        """None if there is no peer. Later checks compare with its result."""
        peer = self._peer
        if peer is None:
            return None
        with peer_settings(self.arrays.xp, self._tf32):
            time = time_calls(self.arrays, lambda inputs: peer.call(*inputs), rotate(self.arrays, peer.inputs))
            if self.is_plain:
                self._peer_result = peer.logical(peer.call(*peer.inputs))
        return time

    def time_fused_peer(self) -> float | None:
        if self._peer is None or (fused := self._peer.fused) is None:
            return None
        with peer_settings(self.arrays.xp, self._tf32):
            return time_calls(self.arrays, lambda inputs: fused(*inputs), rotate(self.arrays, self._peer.inputs))

    @cached_property
    def _peer(self) -> Peer | None:
        return make_peer(self.case)

    @cached_property
    def _inputs(self) -> list[Any]:
        return rotate(self.arrays, (self.case.operands, self.case.arguments))

    def time(self, instance: Any) -> float:
        return time_run(self.case, instance, self._inputs)

    def time_into_out(self, instance: Any) -> float:
        """For an instance with open sizes, whose operands may not tell it the result's shape."""
        out = self.case.blank()
        return time_calls(self.arrays, lambda each: instance.run(*each[0], **each[1], out=out), self._inputs)

    def check(self, instance: Any) -> str:
        """What is wrong with an instance's result, or nothing. Unless it agrees with the peer's, float64 decides."""
        out = self.case.blank()
        returned = self.case.run(instance, out=out)
        self.judge = "peer" if self._agrees(out) else "float64"
        return (
            ""
            if self.judge == "peer"
            else self.case.compare(returned if isinstance(returned, tuple) else out).complaint
        )

    def _agrees(self, out: Any) -> bool:
        if not self._peer_result or self.problem.dtype not in _AGREEMENT:
            return False
        for storages, stored, theirs in zip(self.case.storages, self.case.as_list(out), self._peer_result, strict=True):
            theirs = theirs.float()
            difference = (storages[-1].view(self.arrays, stored).float() - theirs).abs_()
            size = theirs.abs()
            if not bool((difference <= size.add_(size.mean()).mul_(_AGREEMENT[self.problem.dtype])).all()):
                return False
        return True
