"""Calls on a real GPU: both array libraries, streams, workspaces, graphs and threads."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from ckbuilder import ArgumentError, ConvolutionBuilder, parse_problem
from ckbuilder.runtime.call import Call
from kernels.guarded import download, same_bits
from kernels.trial import Arrangement, Trial

pytestmark = pytest.mark.gpu

WINDOW = {"layout": "NHWC", "dtype": "fp16", "batch": 4, "input_size": 28, "filter_size": 3, "padding": 1}
CONVOLUTION = WINDOW | {"in_channels": 64, "out_channels": 128}
GROUPS = {
    "op": "grouped_gemm",
    "layout": "RCR",
    "dtype": "bf16",
    "sizes": [[200, 256, 128], [0, 256, 128], [70, 256, 128]],
}
JOBS = {
    "forward": Trial(CONVOLUTION | {"epilogue": "relu(acc + bias)"}, names={"bias": [-1, "vector", "fp16"]}),
    "two stages": Trial(CONVOLUTION | {"direction": "backward_weight", "implementation": {"split_k": 4}}),
    "list": Trial(GROUPS),
    "packed": Trial(GROUPS, form="packed"),
    "column_to_image": Trial(WINDOW | {"op": "column_to_image", "channels": 64}),
}


class Torch:
    name = "torch:cuda"

    def __init__(self):
        self.module = pytest.importorskip("torch")
        self.type, self.synchronize = self.module.Tensor, self.module.cuda.synchronize
        self.stream, self.use = self.module.cuda.Stream, self.module.cuda.stream

    def copy(self, to, source):
        to.copy_(source)

    @contextmanager
    def capture(self):
        graph = self.module.cuda.CUDAGraph()
        with self.module.cuda.graph(graph):
            yield graph.replay


class Cupy:
    name = "cupy"

    def __init__(self):
        self.module = pytest.importorskip("cupy")
        self.type, self.synchronize = self.module.ndarray, self.module.cuda.runtime.deviceSynchronize

    def stream(self):
        return self.module.cuda.Stream(non_blocking=True)

    def use(self, stream):
        return stream

    def copy(self, to, source):
        if to.size:
            to.data.copy_from_device_async(source.data, to.nbytes, self.module.cuda.get_current_stream())

    @contextmanager
    def capture(self):
        graphs = []
        with self.stream() as stream:
            stream.begin_capture()
            try:
                yield lambda: graphs[0].launch()
            finally:
                graphs.append(stream.end_capture())


@pytest.fixture(params=[Torch, Cupy])
def library(request):
    return request.param()


class Job:
    """An instance for wherever the arrays are, and two calls of one kind with different values."""

    def __init__(self, trial, target, library):
        self.library = library
        self.first, self.second = (
            Arrangement(replace(trial, target=target, library=library.name, seed=seed)) for seed in (0, 1)
        )
        self.instance = ConvolutionBuilder(parse_problem(trial.problem)).build()
        library.synchronize()

    def run(self, call=None, **keywords):
        call = call or self.first
        return self.instance.run(*call.operands, **call.named, **keywords)

    def overwrite_first(self):
        """With the second call's values, on the current stream."""
        calls = ([*call.operands, *call.named.values()] for call in (self.first, self.second))
        for to, source in zip(*calls, strict=True):
            for pair in zip(to, source, strict=True) if isinstance(to, list) else [(to, source)]:
                self.library.copy(*pair)

    def fetch(self, result):
        self.library.synchronize()
        assert all(isinstance(each, self.library.type) for each in self.first.case.as_list(result))
        return [download(each) for each in result] if isinstance(result, list) else download(result)

    def expect(self, result, call=None):
        verdict = (call or self.first).case.compare(self.fetch(result))
        assert verdict, verdict.complaint


@pytest.fixture(params=JOBS)
def job(request, gpu, library):
    return Job(JOBS[request.param], gpu, library)


def test_the_result_is_of_the_operands_library(job, gpu):
    job.expect(job.run())
    assert job.instance.target == gpu


@pytest.mark.parametrize("how", ["current", "keyword"])
def test_work_goes_to_the_stream(job, library, how):
    """The stream is kept busy before the values arrive, so work on any other would see the old ones."""
    job.expect(job.run())
    stream, ballast = library.stream(), job.first.place("ballast", np.zeros((2, 2**24), np.int32)).array
    with library.use(stream):
        for _ in range(200):
            library.copy(ballast[0], ballast[1])
        job.overwrite_first()
        result = job.run() if how == "current" else None
    job.expect(result if how == "current" else job.run(stream=stream), job.second)


def test_the_callers_workspace(job, monkeypatch):
    """Its contents cannot show that it was used, since L2 drops summed slices without writing them."""
    monkeypatch.setattr(Call, "_new_workspace", lambda *_: pytest.fail("it allocated a workspace of its own"))
    size = job.instance.workspace_size(*job.first.operands, **job.first.named)
    workspace = job.first.place("workspace", np.full(size, -1, np.int8))
    job.expect(job.run(workspace=workspace.array))
    workspace.read("the workspace")  # It checks the guard bands.


@pytest.mark.parametrize("warm", [False, True], ids=["first call", "repeated call"])
def test_a_graph_replays_with_new_values(job, library, warm):
    if warm:
        job.expect(job.run())
    with library.capture() as replay:
        result = job.run()
    replay()
    job.expect(result)
    job.expect(job.run(job.second), job.second)  # Whatever the graph refers to must outlive later calls.
    job.overwrite_first()
    replay()
    job.expect(result, job.second)


def test_threads_share_an_instance(job, library):
    # CuPy's pool goes by a stream's handle, which a new stream may inherit while a destroyed one still has work.
    streams = [library.stream() for _ in range(6)]

    def work(number):
        with library.use(streams[number]):
            return [job.run((job.first, job.second)[number % 2]) for _ in range(10)]

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(work, range(6)))
    job.expect(results[0][0], job.first)
    job.expect(results[1][0], job.second)
    for number, own in enumerate(results):
        expected = job.first.case.as_list(job.fetch(results[number % 2][0]))
        for result in own:
            assert all(map(same_bits, job.first.case.as_list(job.fetch(result)), expected))


def test_arrays_never_move_between_devices(gpu, library):
    call = Arrangement(Trial(CONVOLUTION, gpu, library.name))
    (x, w), (host_x, host_w), problem = call.operands, call.case.operands, parse_problem(CONVOLUTION)
    open_problem = problem.model_copy(update={"batch": None})
    with pytest.raises(ArgumentError, match=r"w: expected an array on .*got one on cpu"):
        ConvolutionBuilder(open_problem).build().run(x, host_w)
    with pytest.raises(ArgumentError, match="x: target='host' runs arrays on the CPU"):
        ConvolutionBuilder(open_problem, "host").build().run(x, w)
    with pytest.raises(ArgumentError, match="got arrays on cpu"):
        ConvolutionBuilder(open_problem, gpu).build().run(host_x, host_w)
    with pytest.raises(ArgumentError, match="workspace: expected an array on"):
        ConvolutionBuilder(open_problem).build().run(x, w, workspace=np.zeros(2**20, np.uint8))
