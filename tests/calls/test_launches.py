"""What a prepared call hands to a GPU, as addresses and streams change."""

import struct
from types import SimpleNamespace

import numpy as np

from ckbuilder import ProblemDescriptor
from ckbuilder.binding import Reader, bind
from ckbuilder.runtime.call import Call
from ckbuilder.selection import choose
from ckbuilder.targets import parse_target


def test_tensor_maps_are_encoded_once_and_follow_the_addresses():
    problem, target = ProblemDescriptor(layout="NHWC", dtype="fp16", padding=1), parse_target("sm_90")
    operands = np.empty((32, 16, 16, 64), np.float16), np.empty((64, 3, 3, 64), np.float16)
    arguments, library, _ = Reader(problem).describe(operands, None, {})
    choice, encoded, submitted = choose(bind(problem, target.fp8, arguments), target), [], []
    descriptor = lambda each, address: struct.pack("<Qq112x", address, hash(each))  # noqa: E731
    function = SimpleNamespace(bind=lambda blocks, parameters, stream: lambda: (blocks, parameters.raw, stream))
    device = SimpleNamespace(
        load_all=lambda kernels, target: dict.fromkeys(kernels, function),
        encode=lambda each, address: encoded.append(each) or descriptor(each, address),
        submit=lambda starts: submitted.extend(start() for start in starts),
    )
    call, (launch,) = Call(choice, arguments, library, device), choice.plan.launches
    for step, stream in ((1, 0), (2, 0), (1, 0), (1, 7)):
        addresses = [step << 40, step << 41, step << 42]
        call.launch(addresses, [], None, stream)
        maps = b"".join(descriptor(each, addresses[slot] + offset) for each, slot, offset in launch.maps)
        parameters = struct.pack("<4Q", *addresses, 0) + bytes(launch.constants) + maps
        assert submitted.pop() == (launch.blocks, parameters, stream)
    assert len(encoded) == len(launch.maps) > 1
