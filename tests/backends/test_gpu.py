"""The back ends on a real GPU, with tiny kernels: the first tests to run on a new machine."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from backends import tiny
from ckbuilder.backends import Array, current_device, library_of, stream_handle
from ckbuilder.elements import Element
from ckbuilder.kernel import TensorMap

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["torch", "cupy"])
def module(request):
    return pytest.importorskip(request.param)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def zeros(module, count):
    return module.zeros(count, dtype=module.int32, **({"device": "cuda"} if module.__name__ == "torch" else {}))


def test_launches_from_any_thread(module):
    out, gpu = zeros(module, 5), current_device()
    library, function = library_of(out, "out"), gpu.load(tiny.kernel(), gpu.target)
    function.launch(4, tiny.pack(library.address(out), 2), library.current_stream(gpu)())
    ThreadPoolExecutor().submit(function.launch, 2, tiny.pack(library.address(out), 5), 0).result()
    assert out.tolist() == [7, 7, 2, 2, 0]


def test_allocation_and_streams(module):
    library, gpu, stream = library_of(zeros(module, 1), "x"), current_device(), module.cuda.Stream()
    with library.on_stream(stream_handle(stream, "stream"), gpu):
        assert library.current_stream(gpu)() == stream_handle(stream, "stream") != 0
        for element in Element:
            array = library.allocator((2, 3, 5), element, gpu)()
            assert library.describe(array, "x", element.value) == Array((2, 3, 5), (15, 5, 1), element, gpu, True)
    assert library.current_stream(gpu)() == 0


def test_loading_uploading_and_launching_during_a_capture(torch):
    out, gpu, graph = zeros(torch, 2), current_device(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        stream = torch.cuda.current_stream().cuda_stream
        assert gpu.is_capturing(stream)
        gpu.upload(out.data_ptr(), (40).to_bytes(4, "little"), stream)
        gpu.load(tiny.kernel("p.out[block] += 2;"), gpu.target).launch(2, tiny.pack(out.data_ptr()), stream)
    graph.replay()
    graph.replay()
    assert out.tolist() == [42, 4]


def test_clusters_large_shared_memory_and_tensor_maps(torch):
    out, gpu = zeros(torch, 1024), current_device()
    if gpu.target.arch != "sm_90":
        pytest.skip("needs sm_90")
    body = 'asm volatile("griddepcontrol.wait;"); asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(p.out[block]));'
    function = gpu.load(tiny.kernel(body, shared_bytes=200_000, cluster=2, overlaps=True), gpu.target)
    function.launch(4, tiny.pack(out.data_ptr()), 0)
    assert out[:4].tolist() == [0, 1, 0, 1]
    tiled = TensorMap(Element.FP16, (64, 32), (128,), (64, 8), (1, 1), 128)
    im2col = TensorMap(Element.FP16, (64, 4, 4, 2), (128, 512, 2048), (64, 16), (1,) * 4, 128, ((-1, -1), (-1, -1)))
    large, arrays = replace(tiled, extents=(64, 1 << 14)), [out, out[4:], zeros(torch, 1 << 24)]
    for tensor_map in (tiled, im2col, large):  # Calls encode a map once, and then change only its first 8 bytes.
        assert len({gpu.encode(tensor_map, each.data_ptr())[8:] for each in arrays}) == 1
