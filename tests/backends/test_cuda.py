"""The calls to NVIDIA's driver, as a mock of it sees them."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from backends import tiny

PRELUDE = """
import ctypes, threading
from backends import tiny
from ckbuilder.backends import cuda, current_device
from ckbuilder.elements import Element
from ckbuilder.errors import DeviceError
from ckbuilder.kernel import GRID_ROW, TensorMap

gpu = current_device()
"""


@pytest.fixture(scope="module")
def calls(needs, tmp_path_factory):
    """Runs a script over the mock, and gives the lines that either of them printed."""
    needs("nvrtc")
    folders = [*(Path(root, "nvidia/cu13/include") for root in sys.path), Path("/usr/local/cuda/include")]
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).with_name("mock_cuda.cpp")
    includes = [f"-I{include}" for include in folders]
    subprocess.run([needs("c++"), "-shared", "-fPIC", *includes, source, "-o", folder / "libcuda.so.1"], check=True)

    def run(script, **environment):
        code = PRELUDE + textwrap.dedent(script)
        return tiny.python(code, LD_LIBRARY_PATH=folder, PYTHONUNBUFFERED=1, **environment).split("\n")

    return run


def test_a_driver_with_no_gpu_means_the_host(calls):
    assert calls("print(gpu, gpu.target.name)", MOCK_NO_GPU=1) == ["cpu host"]


def test_a_long_kernel_starts_early_only_if_its_blocks_cannot_pile_up(calls):
    lines = calls("""
        for is_long, blocks in ((True, 2 * 114), (True, 2 * 114 + 2), (False, 114)):
            kernel = tiny.kernel(shared_bytes=70_000, cluster=2, overlaps=True, is_long=is_long)
            gpu.load(kernel, gpu.target).launch(blocks, tiny.pack(8, 9), 0)
    """)
    attributes = [line.partition("parameters=8,9 ")[2] for line in lines if line.startswith("launch")]
    assert attributes == ["cluster=2,1,1", "cluster=2,1,1 overlaps=1", "cluster=2,1,1 overlaps=1"]


def test_launches(calls):
    assert calls("""
        print(gpu, gpu.target.name, gpu.target.multiprocessors, gpu is cuda.device(0))
        plain = gpu.load(tiny.kernel(), gpu.target)
        assert gpu.load(tiny.kernel(), gpu.target) is plain
        for blocks in (0, 5, GRID_ROW, 2 * GRID_ROW + 1):
            plain.launch(blocks, tiny.pack(1 << 40, 7), 0)
        hopper = gpu.load(tiny.kernel(shared_bytes=200_000, cluster=2, overlaps=True), gpu.target)
        hopper.launch(6, tiny.pack(8, 9), 0xAB00000000)
        try:
            gpu.load(tiny.kernel(shared_bytes=300_000), gpu.target)
        except DeviceError as error:
            print(error)
        plain.launch(1, tiny.pack(0), 0)
    """) == [
        "cuda:0 sm_90 114 True",
        "load",
        f"launch grid=5,1,1 block=64,1,1 shared=0 stream=0 parameters={1 << 40},7",
        f"launch grid=1048576,1,1 block=64,1,1 shared=0 stream=0 parameters={1 << 40},7",
        f"launch grid=1048576,3,1 block=64,1,1 shared=0 stream=0 parameters={1 << 40},7",
        "load",
        "launch grid=6,1,1 block=64,1,1 shared=200000 stream=ab00000000 parameters=8,9 cluster=2,1,1 overlaps=1",
        "load",
        "cuFuncSetAttribute failed on cuda:0: invalid argument (1)",
        "launch grid=1,1,1 block=64,1,1 shared=0 stream=0 parameters=0,1",
    ]


def test_a_device_that_is_not_current_and_a_thread_with_no_context(calls):
    launch = "launch grid=1,1,1 block=64,1,1 shared=0 stream=0 parameters=0,1"
    assert calls("""
        gpu.library.cuCtxSetCurrent(ctypes.c_size_t(cuda.device(1).context))
        function = gpu.load(tiny.kernel(), gpu.target)
        function.launch(1, tiny.pack(0), 0)
        print(current_device(), current_device().target.multiprocessors)
        current_device().load(tiny.kernel(), gpu.target).launch(1, tiny.pack(0), 0)
        threading.Thread(target=function.launch, args=(1, tiny.pack(0), 0)).start()
    """) == ["load", launch, "cuda:1 115", "load", launch, launch]


def test_a_captured_upload_is_pinned_once(calls):
    assert calls("""
        for stream in (0, 0x5100000000, 0x5100000000):
            gpu.upload(0xD000000000, bytes([1, 0, 2]), stream)
    """) == ["upload to=d000000000 stream=0 1,0,2", "pin", *["upload to=d000000000 stream=5100000000 1,0,2"] * 2]


def test_foreign_arrays_are_ordered_in_cudas_numbering_of_streams(calls):
    """No CuPy for CUDA runs here, so a stand-in gives the current stream."""
    assert calls("""
        from types import SimpleNamespace
        import numpy as np
        from ckbuilder.backends import Importer, foreign

        foreign.default_library = lambda on_host: SimpleNamespace(backend="cuda", current_stream=lambda gpu: lambda: 0)

        def export(stream, max_version):
            print("told", stream)
            return np.zeros(1).__dlpack__(max_version=max_version)

        def interface(stream, address=1 << 40):
            fields = {"shape": (1,), "typestr": "<f4", "data": (address, False), "stream": stream}
            return SimpleNamespace(__cuda_array_interface__=fields)

        for stream in (None, 0, 1, 2, 0xAB00000000, 0x5100000000):
            Importer(stream).view(SimpleNamespace(__dlpack__=export, __dlpack_device__=lambda: (2, 0)), "x")
        for stream, producer in [(0, 1), (1, 1), (0, None), (0, 2), (0xAB00000000, 1), (0x5100000000, 0xCD00000000)]:
            importer = Importer(stream)
            importer.view(interface(producer), "x")
            with importer.launching():
                print("launch")
        print(Importer(None).view(interface(None, 1 << 41), "x").memory.device)
    """) == [
        *(f"told {stream}" for stream in (1, 1, 1, 2, 0xAB00000000, -1)),
        *["launch"] * 3,
        *("stream 0 waits for 2", "launch", "stream 2 waits for 0"),
        *("stream ab00000000 waits for 0", "launch", "stream 0 waits for ab00000000"),
        "launch",
        "cuda:1",
    ]


def test_tensor_maps(calls):
    lines = calls("""
        def show(tensor_map):
            descriptor = gpu.encode(tensor_map, 0xD000000000)
            print(len(descriptor), hex(int.from_bytes(descriptor[8:], "little") ^ (1 << 960) - 1))

        show(TensorMap(Element.FP16, (64, 1024), (128,), (64, 8), (1, 1), 128))
        show(TensorMap(Element.BF16, (64, 1023), (128,), (32, 8), (1, 1), 64))
        corners = (-1, -2), (-3, 0)
        show(TensorMap(Element.FP32, (8, 5, 6, 2), (32, 160, 1 << 33), (8, 128), (1, 2, 3, 1), 32, corners))
        for element in (Element.INT32, Element.INT8, Element.FP8_OCP):
            gpu.encode(TensorMap(element, (16,), (), (16,), (1,), 0), 16)
    """)
    assert lines == [
        "FP16 swizzle=128 at=d000000000 extents=64,1024 strides=128 steps=1,1 box=64,8",
        "128 0x0",
        "BF16 swizzle=64 at=d000000000 extents=64,1023 strides=128 steps=1,1 box=32,8",
        f"128 {1 << 21:#x}",  # Just under 128 KiB, so bit 21 of the second word is cleared.
        f"FP32 swizzle=32 at=d000000000 extents=8,5,6,2 strides=32,160,{1 << 33} steps=1,2,3,1 "
        "lower=-1,-2 upper=-3,0 channels=8 pixels=128",
        "128 0x0",
        *(f"{name} swizzle=0 at=10 extents=16 strides= steps=1 box=16" for name in ("INT32", "bytes", "bytes")),
    ]


ON_THE_CPU = """
    import numpy as np
    from ckbuilder import ConvolutionBuilder, ProblemDescriptor

    sizes = dict(batch=1, input_size=4, filter_size=3, in_channels=2, out_channels=1)
    instance = ConvolutionBuilder(ProblemDescriptor(layout="NWC", dtype="fp32", **sizes)).build()
    print(instance.run(np.ones((1, 4, 2), "f"), np.ones((1, 3, 2), "f")).ravel().tolist())
"""
# Only the report on the environment is of interest, so no family is tried.
DOCTOR = """
    import sys
    from ckbuilder.cli import main

    sys.modules["ckbuilder.cli.doctor"]._trials = lambda target: []
    sys.modules["ckbuilder.cli.doctor"].arrays_for = lambda target: type("Arrays", (), {"xp": sys})
    try:
        main(["doctor", *ARGUMENTS])
    except SystemExit as ended:
        print("status", ended.code)
"""


def doctor(*arguments):
    return DOCTOR.replace("ARGUMENTS", repr(arguments))


def only_nvrtc(package):
    """A script's start that hides every NVRTC but that of one wheel."""
    return f"""
    from ckbuilder.backends import nvrtc
    folders = [folder for folder in nvrtc._library_folders() if "/nvidia/{package}/" in folder]
    nvrtc._library_folders = lambda: folders
"""


@pytest.mark.parametrize(
    ("machine", "reason"),
    [({"MOCK_SM": 75}, "cuda:0 is sm_75"), ({"MOCK_DRIVER": 11080}, "supports CUDA 11.8, and ckbuilder needs 12.0")],
    ids=["T4", "old driver"],
)
@pytest.mark.sample(every=2)
def test_an_unusable_gpu_leaves_the_cpu_working_and_doctor_says_why(calls, machine, reason):
    script = """
    try:
        cuda.device(0).target
    except Exception as error:
        print(error)
    """
    result, refusal, *report = calls(ON_THE_CPU + script + doctor("--target", "host"), COLUMNS=500, **machine)
    assert result == "[6.0, 6.0]"
    assert reason in refusal
    assert f"GPU: unusable: {refusal}" in report
    assert report[-1] == "status 0"


def test_a_gpu_without_nvrtc_leaves_the_cpu_working(calls):
    script = """
    for attempt in (ConvolutionBuilder(instance.problem, "sm_90").build, lambda: gpu.load(tiny.kernel(), gpu.target)):
        try:
            attempt()
        except Exception as error:
            print(error)
    """
    result, named, loaded = calls(only_nvrtc("none") + ON_THE_CPU + script)
    assert result == "[6.0, 6.0]"
    assert "`cuda` extra" in named
    assert loaded == named


@pytest.mark.parametrize(("driver", "major"), [(12040, 12), (13000, 13), (14000, 13)])
@pytest.mark.sample(every=3)
def test_the_driver_decides_between_the_two_nvrtcs_of_the_extra(calls, driver, major):
    script = """
        from ckbuilder.backends.cuda_versions import compiler_version
        print(compiler_version(gpu.load(tiny.kernel(), gpu.target).code.binary)[0])
    """
    assert calls(script, MOCK_DRIVER=driver) == ["load", str(major)]


def test_an_nvrtc_newer_than_the_driver_is_named_with_the_remedy(calls):
    script = """
    try:
        gpu.load(tiny.kernel(), gpu.target)
    except DeviceError as error:
        print(error)
    """
    refusal, *report = calls(only_nvrtc("cu13") + script + doctor(), MOCK_DRIVER=12080, COLUMNS=500)
    assert re.search(r"NVRTC 13\.\d+.*CUDA 12\.8.*pip install nvidia-cuda-nvrtc-cu12", refusal)
    assert f"NVRTC: FAILED: {refusal}" in report
    assert report[-1] == "status 1"


@pytest.mark.parametrize(("sm", "loaded"), [(103, "load"), (129, "load PTX"), (190, "load PTX")])
@pytest.mark.sample(every=2)
def test_a_gpu_that_nvrtc_does_not_know_gets_ptx(calls, sm, loaded):
    script = "print(gpu.target.name); gpu.load(tiny.kernel(), gpu.target)"
    assert calls(script, MOCK_SM=sm) == [f"sm_{sm}", loaded]
