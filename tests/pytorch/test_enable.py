"""`enable()`: the same results as stock PyTorch's under all of its machinery, on our kernels, and an honest report."""

import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from itertools import cycle
from random import Random

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import ckbuilder.torch as ck
from ckbuilder import ArgumentError, CompilerError, ConvolutionBuilder, DeviceError, instance, tune
from ckbuilder.backends import cache_info, compilation
from ckbuilder.backends.torch_arrays import PyTorch
from ckbuilder.selection import background
from ckbuilder.targets import parse_target
from ckbuilder.torch import calls, enabling, usage
from ckbuilder.torch.rate_limit import RateLimit

from .nets import DEVICES, assert_close, layout_of


@contextmanager
def ours(*operators):
    """Inside, our kernels must serve these operators, and PyTorch's nothing."""
    with ck.enable(wait=True, cpu=True):
        yield
    rows = ck.report()
    assert {row.operator for row in rows} == set(operators or ["convolution"]), str(rows)
    assert all(row.ours and not row.pytorch and row.kernels for row in rows), str(rows)


def assert_same(got, expected):
    """Shapes, types and strides are exactly stock's."""
    for mine, theirs in zip(*map(torch.utils._pytree.tree_leaves, (got, expected)), strict=True):
        assert layout_of(mine) == layout_of(theirs)
        assert_close(mine, theirs)


def as_stock(function, *operators):
    expected = function()
    with ours(*operators):
        got = function()
    assert_same(got, expected)
    return got


BOTH = "convolution", "convolution_backward"


def layer(device="cpu"):
    """Host kernels take a second each to compile, so most tests share this layer's."""
    return nn.Conv2d(4, 4, 3, padding=1, device=device), torch.randn(2, 4, 7, 5, device=device)


def with_gradients(module, x):
    x = x.detach().requires_grad_()
    y = module(x)
    return y, torch.autograd.grad(y.square().sum(), [x, *module.parameters()])


@pytest.mark.parametrize("device", DEVICES)
def test_modules_functions_and_subclasses(device):
    class Padded(nn.Conv2d):
        def forward(self, x):
            return super().forward(functional.pad(x, (0, 0, 2, 0)))

    conv, x = layer(device)
    subclass = Padded(4, 4, 3, padding=1, device=device)
    as_stock(lambda: with_gradients(conv, x), *BOTH)
    as_stock(lambda: (subclass(x), functional.conv2d(x[0], conv.weight, conv.bias, padding="same")))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("inputs_last", [False, True])
@pytest.mark.parametrize("weights_last", [False, pytest.param(True, marks=pytest.mark.full)])
def test_results_have_stocks_strides(device, inputs_last, weights_last):
    conv, x = layer(device)
    conv = conv.to(memory_format=torch.channels_last) if weights_last else conv
    as_stock(lambda: conv(x.to(memory_format=torch.channels_last) if inputs_last else x))


def drawn_call(random, device):
    """A convolution and its gradients, on tensors whose axes lie in any order and often have one element."""
    rank, groups, is_transposed = random.choice([1, 2, 2, 3]), random.choice([1, 1, 2, 3]), random.random() < 0.3
    dtype = random.choice([torch.float32, torch.bfloat16, torch.float16])

    def tensor(*shape):
        last = [0, *range(2, len(shape)), 1]
        order = random.choice([range(len(shape)), last, last, random.sample(last, len(last))])
        stored = torch.zeros([shape[axis] for axis in order], dtype=dtype, device=device)
        return stored.permute([list(order).index(axis) for axis in range(len(shape))]).requires_grad_()

    ins, outs, taps = random.choice([1, 2, 8]), random.choice([1, 2, 8]), random.choices([1, 3], k=rank)
    x = tensor(random.choice([1, 2, 17]), groups * ins, *random.choices([1, 3, 6], k=rank))
    weight = tensor(groups * ins, outs, *taps) if is_transposed else tensor(groups * outs, ins, *taps)
    padding, stride = [each // 2 for each in taps], random.choices([1, 2], k=rank)
    if device == "cpu" and max(taps) == 1:  # PyTorch's own backward pass of a strided 1x1 filter can corrupt the heap.
        stride = [1] * rank
    settings = stride, padding, [random.choice([1, 1, 2])] * rank, is_transposed, [0] * rank, groups

    def call():
        y = torch.convolution(x, weight, None, *settings)
        return y, *torch.autograd.grad(y, (x, weight), torch.zeros_like(y))

    return call


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("count", [150, pytest.param(3000, marks=pytest.mark.full)])
def test_drawn_calls_have_stocks_shapes_and_strides(device, count):
    """A rehearsal allocates as a call does, and compiles nothing."""
    random, requests, expected = Random(count), [], {}
    for call in (drawn_call(random, device) for _ in range(count)):
        with suppress(RuntimeError):  # The filter is larger than the image.
            expected[call] = list(map(layout_of, call()))
    in_this_thread = torch.autograd.set_multithreading_enabled(False)
    with in_this_thread, ck.enable(cpu=True), calls.rehearsing(lambda *_: requests.append(None)):
        got = {call: list(map(layout_of, call())) for call in expected}
    assert [(got[call], expected[call]) for call in got if got[call] != expected[call]] == []
    assert len(requests) > 1.5 * count


@pytest.mark.parametrize("device", DEVICES)
def test_an_image_that_was_permuted_into_shape_can_be_viewed(device):
    conv, hwc = layer(device)[0], torch.randn(7, 5, 4, device=device)
    as_stock(lambda: conv(hwc.permute(2, 0, 1).unsqueeze(0)).view(1, -1))


@pytest.mark.parametrize("device", DEVICES)
def test_fold_unfold_and_grouped_products(device):
    x = torch.randn(2, 3, 6, 5, device=device)
    as_stock(lambda: functional.fold(functional.unfold(x[0], 2), (6, 5), 2), "unfold", "fold")
    a, b = (torch.randn(shape, device=device).bfloat16().requires_grad_() for shape in ((24, 16), (2, 16, 8)))
    ends = torch.tensor([8, 24], dtype=torch.int32, device=device)

    def product():
        y = torch._grouped_mm(a, b, ends)
        return y, torch.autograd.grad(y, (a, b), y.detach())

    as_stock(product, "grouped_mm")


def test_torch_func_and_second_derivatives():
    conv, x = layer()
    as_stock(lambda: torch.func.jvp(conv, (x,), (x,)))
    as_stock(lambda: torch.func.vmap(torch.func.grad(lambda each: conv(each).square().sum()))(x), *BOTH)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_compiled_derivatives(backend):
    conv, x = layer()
    tangent = torch.compile(lambda x: torch.func.jvp(conv, (x,), (x,))[1], backend=backend)
    gradient = torch.compile(torch.func.grad(lambda x: conv(x).square().sum()), backend=backend)
    assert as_stock(lambda: tangent(x)).abs().max() > 0
    as_stock(lambda: gradient(x), *BOTH)


def test_exported_and_traced_graphs_and_counting_flops():
    conv, x = layer()
    with ck.enable(wait=True, cpu=True):
        batch = torch.export.Dim("batch")
        exported = torch.export.export(conv, (x,), dynamic_shapes={"input": {0: batch}}).module()
        traced = torch.jit.trace(conv, x, check_trace=False)
    assert "ckbuilder" not in str(exported.graph) + str(traced.graph)
    as_stock(lambda: exported(torch.cat([x, x])))
    as_stock(lambda: traced(x))
    with ours(), FlopCounterMode(display=False) as counter:
        conv(x)
    assert counter.get_total_flops() == 2 * x.numel() * 4 * 9


def test_a_tensor_subclass_still_sees_its_calls():
    seen = []

    class Watching(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    conv, x = layer()
    weight = conv.weight.detach().as_subclass(Watching)
    with ours():
        y = functional.conv2d(x, weight, conv.bias, padding=1)
    assert seen == [functional.conv2d] and type(y) is Watching
    assert_close(y.as_subclass(torch.Tensor), conv(x))


def test_autocast_modes_and_inference():
    conv, x = layer()
    as_stock(torch.inference_mode()(lambda: conv(x)))
    with torch.device("cpu"):  # This installs a function mode.
        as_stock(lambda: conv(x))
    assert as_stock(torch.autocast("cpu", torch.bfloat16)(lambda: conv(x))).dtype is torch.bfloat16


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda conv, x: conv.double()(x.double()), "got torch.float64"),
        (lambda conv, x: functional.unfold(x > 0, 2), "got torch.bool"),
        (lambda conv, x: conv(x[:0]), "empty"),
        (lambda conv, x: functional.conv_transpose2d(x, conv.weight, output_padding=1, dilation=2), "output_padding"),
    ],
)
def test_what_we_do_not_take_runs_on_pytorchs_kernel(call, reason):
    conv, x = layer()
    expected = call(conv, x)
    with ck.enable(wait=True, cpu=True):
        assert torch.equal(call(conv, x), expected)
    (row,) = ck.report()
    assert (row.ours, row.pytorch) == (0, 1) and reason in row.reason and reason in str(ck.report())


def test_a_release_without_the_private_names_costs_only_speed(monkeypatch):
    conv, x = layer()
    expected = conv(x)
    monkeypatch.delattr(torch._C, "_select_conv_backend")
    with ck.enable(wait=True, cpu=True):
        assert torch.equal(conv(x), expected)
    assert "this release of PyTorch" in ck.report()[0].reason


def test_a_kernel_that_fails_to_compile_is_reported_and_replaced(empty_cache, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    conv, x = nn.Conv1d(3, 5, 4), torch.randn(1, 3, 9)
    expected = conv(x)
    with ck.enable(wait=True, cpu=True), pytest.warns(UserWarning, match="stays on PyTorch's kernel"):
        assert torch.equal(conv(x), expected) and torch.equal(conv(x), expected)
    (row,) = ck.report()
    assert (row.ours, row.pytorch) == (0, 2) and "no-such-compiler" in row.reason


def test_no_memory_for_a_workspace_is_pytorchs_kind_of_error(monkeypatch):
    def exhausted():
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(PyTorch, "_allocator", lambda *_: exhausted)
    problem = {"layout": "NWC", "dtype": "fp32", "implementation": {"split_k": 2}}
    with pytest.raises(torch.OutOfMemoryError) as raised:
        ConvolutionBuilder(problem).build().run(torch.ones(1, 4, 64), torch.ones(2, 1, 64))
    assert isinstance(raised.value, DeviceError)


def test_disabling_and_nesting():
    conv, x = layer()

    def counted():
        conv(x)
        return sum(row.ours + row.pytorch for row in ck.report())

    ck.enable(wait=True, cpu=True)
    try:
        assert counted() == 1
        with ck.enable():
            assert counted() == 1
        assert counted() == 2
    finally:
        ck.disable()
    assert counted() == 2
    ck.disable()
    with pytest.raises(ArgumentError, match="cpu: expected True or False"):
        ck.enable(cpu="no")


def test_pytorch_serves_until_our_kernel_is_ready(empty_cache, monkeypatch):
    monkeypatch.setattr(enabling._POLLING, "attempt", lambda start: start())
    monkeypatch.setattr("ckbuilder.selection.plan_cache._plan_class", None)  # Only a worker may plan.
    conv, x = nn.Conv1d(3, 6, 2), torch.randn(1, 3, 9)
    expected, deadline = conv(x), time.monotonic() + 120
    with ck.enable(cpu=True):
        assert torch.equal(conv(x), expected)
        assert ck.report()[0].reason == "our kernel was still being compiled"
        while not ck.report()[0].ours and time.monotonic() < deadline:
            time.sleep(0.05)
            got = conv(x)
        assert_same(got, expected)
        conv(torch.randn(1, 3, 17))  # A new size of the same class waits for nothing.
    assert [(row.ours, bool(row.pytorch)) for row in ck.report()] == [(1, True), (1, False)]


def test_an_adjacent_size_class_serves_until_its_own_kernel_is_ready(empty_cache, monkeypatch):
    monkeypatch.setattr(enabling._POLLING, "attempt", lambda start: start())
    monkeypatch.setattr(calls, "HOST", parse_target("host:gfx942"))  # The plain CPU target has one class for all sizes.
    finished, run = threading.Event(), background._Planning.run
    monkeypatch.setattr(background._Planning, "run", lambda self: finished.wait() and run(self))
    conv, x, deadline = nn.Conv1d(5, 9, 2), torch.randn(1, 5, 801), time.monotonic() + 120
    with ck.enable(wait=True, cpu=True):
        conv(x[..., :201].contiguous())
    expected = conv(x)
    with ck.enable(cpu=True):
        assert_same(conv(x), expected)
        finished.set()
        assert [(row.ours, row.pytorch) for row in ck.report()] == [(1, 0)]
        monkeypatch.setattr(enabling, "_start", lambda *given, f=enabling._start: ready.append(f(*given)) or ready[-1])
        ready = []
        while not any(ready) and time.monotonic() < deadline:
            time.sleep(0.05)
            assert_same(conv(x), expected)
        assert ready[-1] and not ck.report()[0].pytorch


def test_calls_that_wait_for_the_same_job_look_it_up_once(empty_cache, monkeypatch):
    monkeypatch.setattr(enabling._POLLING, "attempt", lambda start: start())
    finished, looked_up = threading.Event(), []
    for job in (background._Planning, compilation._Compilation):
        monkeypatch.setattr(job, "run", lambda self, run=job.run: finished.wait() and run(self))
    for name in ("start_planning", "poll_for_kernels"):
        function = getattr(instance, name)
        monkeypatch.setattr(instance, name, lambda *each, f=function: looked_up.append(f.__name__) or f(*each))
    conv, deadline = nn.Conv1d(3, 5, 2), time.monotonic() + 120
    with ck.enable(cpu=True):
        for length in range(9, 19):
            conv(torch.randn(1, 3, length))
        finished.set()
        assert looked_up == ["start_planning"]
        while not ck.report()[0].ours and time.monotonic() < deadline:
            time.sleep(0.01)
            conv(torch.randn(1, 3, 9))
    assert ck.report()[0].ours and looked_up == ["start_planning"]


def test_a_class_that_has_never_run_is_lent_for_a_while_before_the_next_is_planned(empty_cache, monkeypatch):
    monkeypatch.setattr(enabling._POLLING, "attempt", lambda start: start())
    monkeypatch.setattr(calls, "HOST", parse_target("host:gfx942"))
    monkeypatch.setattr(instance, "_FREE_LOANS", 2)
    planned, finished, run = [], threading.Event(), background._Planning.run

    def plan_only_the_first(self):
        planned.append(self.entry.sizes)
        return (len(planned) == 1 or finished.wait()) and run(self)

    monkeypatch.setattr(background._Planning, "run", plan_only_the_first)
    conv, lengths, deadline = nn.Conv1d(5, 11, 2), cycle(range(801, 2000, 8)), time.monotonic() + 60
    try:
        with ck.enable(cpu=True):
            conv(torch.randn(1, 5, 201))
            while not ck.report()[-1].ours and time.monotonic() < deadline:
                assert len(planned) <= 1
                time.sleep(0.05)
                got = conv(x := torch.randn(1, 5, next(lengths)))
            assert ck.report()[-1].ours and not ck.report()[0].ours
            conv(x)
            time.sleep(0.05)
            assert len(planned) == 1
            conv(x)
            while len(planned) == 1 and time.monotonic() < deadline:
                time.sleep(0.01)
            assert len(planned) == 2
    finally:
        finished.set()
    assert_same(got, conv(x))


def test_a_failure_in_the_background_reaches_a_call_of_any_size(empty_cache, monkeypatch):
    def fail(self):
        raise CompilerError("no compiler today")

    monkeypatch.setattr(enabling._POLLING, "attempt", lambda start: start())
    monkeypatch.setattr(compilation._Compilation, "run", fail)
    conv = nn.Conv1d(3, 9, 2)
    with ck.enable(cpu=True), pytest.warns(UserWarning, match="stays on PyTorch's kernel: no compiler today") as warned:
        for length in range(9, 1200):
            conv(torch.randn(1, 3, length))
            if warned:
                break
            time.sleep(0.05)


def test_a_plans_kernels_compile_without_a_second_call(empty_cache, monkeypatch):
    compiled = threading.Event()
    monkeypatch.setattr(enabling._POLLING, "attempt", lambda start: start())
    monkeypatch.setattr(compilation._Compilation, "run", lambda self: compiled.set())
    with ck.enable(cpu=True):
        nn.Conv1d(3, 7, 2)(torch.randn(1, 3, 9))
        assert compiled.wait(120)


@pytest.mark.parametrize("is_ready", [False, True])
def test_kernels_that_are_not_ready_take_a_third_of_the_time(is_ready):
    now, attempts = [0.0], []
    limit = RateLimit(lambda: now[0])

    def start():
        now[0] += 0.01
        attempts.append(now[0])
        return is_ready

    while now[0] < 10:
        limit.attempt(start)
        now[0] += 0.001
    assert len(attempts) * 0.01 == pytest.approx(10 * (10 / 11 if is_ready else 1 / 3), rel=0.02)


def test_one_long_pause_does_not_keep_finished_kernels_waiting():
    now = [0.0]
    limit = RateLimit(lambda: now[0])

    def pause():
        now[0] += 5
        return False

    limit.attempt(pause)
    now[0] += 0.1
    assert limit.attempt(lambda: True)


def test_a_deterministic_program_waits():
    conv, x = nn.Conv1d(2, 7, 2), torch.randn(1, 2, 9)
    with ck.enable(cpu=True), torch.backends.cudnn.flags(enabled=True, deterministic=True):
        conv(x)
    assert (ck.report()[0].ours, ck.report()[0].pytorch) == (1, 0)


def test_benchmark_compiles_sizes_in_until_a_layer_has_met_a_few(launches, monkeypatch):
    monkeypatch.setattr(calls, "_MAX_FIXED_SIZES", 1)
    calls._fixed.clear()
    conv, x = layer()
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        as_stock(lambda: [conv(x), conv(x[:1]), conv(x)])
    assert [each.batch for each in launches] == [2, None, 2]


def test_a_winner_for_open_sizes_applies_with_benchmark_too(launches, monkeypatch, tmp_path):
    monkeypatch.setenv("CKBUILDER_TUNING_FILE", str(tmp_path / "tuning.jsonl"))
    monkeypatch.setattr("ckbuilder.tuning.trials.MAX_TRIALS", 1)
    calls._fixed.clear()
    conv, x = layer()
    assert not tune(ck.problems(conv, x), "host", open_sizes=True)[0].failure
    launches.clear()
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        as_stock(lambda: conv(x))
    assert [each.batch for each in launches] == [None]


def test_precompile_covers_a_model_that_is_not_converted(empty_cache):
    conv, x = nn.Conv1d(2, 3, 5), torch.randn(1, 2, 9)
    with ck.enable(cpu=True):
        ck.precompile(conv, x)
        assert cache_info().entries >= 2 and not ck.report()
        conv(x).sum().backward()
    assert [(row.operator, row.ours, row.pytorch) for row in ck.report()] == [(name, 1, 0) for name in BOTH]


def test_the_report_stays_bounded(monkeypatch):
    monkeypatch.setattr(usage, "MAX_ROWS", 2)
    with ck.enable(cpu=True):
        for length in range(3, 9):
            functional.conv1d(torch.ones(1, 1, length).double(), torch.ones(1, 1, 2).double())
    assert [row.pytorch for row in ck.report()] == [1, 1, 4]


@pytest.mark.full
def test_a_program_exits_while_kernels_are_pending(empty_cache):
    script = "import torch, ckbuilder.torch as ck; ck.enable(cpu=True); torch.nn.Conv1d(3, 3, 3)(torch.ones(3, 9))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.full
def test_dtensor(tmp_path):
    from torch.distributed.tensor import DTensor, Replicate, init_device_mesh

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        (conv, x), mesh = layer(), init_device_mesh("cpu", (1,))
        given = [DTensor.from_local(each.detach(), mesh, [Replicate()]) for each in (x, conv.weight, conv.bias)]
        as_stock(lambda: functional.conv2d(*given, padding=1).to_local())
    finally:
        torch.distributed.destroy_process_group()
