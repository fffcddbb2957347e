"""PyTorch's own samples, error inputs and module inputs for the operators that `enable()` takes."""

from functools import cache

import pytest
import torch

import ckbuilder.torch as ck

from .nets import assert_close, layout_of

FUNCTIONS = [f"{kind}{rank}d" for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)] + ["unfold"]
MODULES = [f"{kind}{rank}d" for kind in ("Conv", "ConvTranspose") for rank in (1, 2, 3)]
PLACES = [
    pytest.param("cpu", torch.float32, marks=pytest.mark.full),
    *(pytest.param("cuda", dtype, marks=pytest.mark.gpu) for dtype in (torch.float32, torch.float16, torch.bfloat16)),
]
# The only calls of these samples that PyTorch's kernel may get.
HANDED_BACK = ("empty", "output_padding is as large as its stride")


@pytest.fixture(autouse=True)
def flags_stay_writable(monkeypatch):
    """Importing PyTorch's samples would freeze `torch.backends`' flags for all later tests in the process."""
    monkeypatch.setattr(torch.backends, "disable_global_flags", lambda: None)


@cache
def op_info(name):
    from torch.testing._internal.common_methods_invocations import op_db

    return next(each for each in op_db if each.name == f"nn.functional.{name}")


def results(function, tensors):
    """The result, and a gradient for each tensor."""
    y = function()
    seed = torch.linspace(-1, 1, y.numel(), device=y.device).view(y.shape).to(y.dtype)
    return y, *torch.autograd.grad(y, tensors, seed)


def assert_as_stock(function, tensors):
    """Returns how many calls our kernels served."""
    expected = results(function, tensors)
    with ck.enable(wait=True, cpu=True):
        got = results(function, tensors)
    for mine, theirs in zip(got, expected, strict=True):
        assert layout_of(mine) == layout_of(theirs), str(ck.report())
        assert_close(mine, theirs)
    for row in ck.report():
        assert not row.pytorch or any(reason in row.reason for reason in HANDED_BACK), row
    return sum(row.ours for row in ck.report())


def check_samples(name, device, dtype, chosen):
    info, served = op_info(name), 0
    for sample in list(info.sample_inputs(device, dtype, requires_grad=True))[chosen]:
        tensors = [each for each in (sample.input, *sample.args) if isinstance(each, torch.Tensor)]
        served += assert_as_stock(lambda s=sample: info.op(s.input, *s.args, **s.kwargs), tensors)
    assert served


@pytest.mark.parametrize("name", ["conv1d", "unfold"])
def test_a_few_samples(name):
    check_samples(name, "cpu", torch.float32, slice(-1, None))


@pytest.mark.parametrize(("device", "dtype"), PLACES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_samples(name, device, dtype):
    # Hundreds of unfold's samples differ in little, and on the host each takes a compilation.
    check_samples(name, device, dtype, slice(None, None, 13 if (name, device) == ("unfold", "cpu") else 1))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", FUNCTIONS[:3])
def test_error_inputs_raise_pytorchs_errors(name, device):
    info = op_info(name)
    cases = list(info.error_inputs(device))
    assert cases
    with ck.enable(wait=True, cpu=True):
        for case in cases:
            sample = case.sample_input
            with pytest.raises(case.error_type, match=case.error_regex):
                info.op(sample.input, *sample.args, **sample.kwargs)
    assert not any(row.ours for row in ck.report())


@pytest.mark.parametrize(("device", "dtype"), PLACES)
@pytest.mark.parametrize("name", MODULES)
def test_modules_in_both_formats(name, device, dtype):
    from torch.testing._internal.common_modules import module_db

    info = next(each for each in module_db if each.module_cls is getattr(torch.nn, name))
    served = 0
    for given in info.module_inputs_func(info, device=device, dtype=dtype, requires_grad=True, training=True):
        module = info.module_cls(*given.constructor_input.args, **given.constructor_input.kwargs).to(device, dtype)
        (x,) = given.forward_input.args
        channels_last = x.movedim(1, -1).contiguous().movedim(-1, 1).detach().requires_grad_()
        for input in (x, channels_last):
            served += assert_as_stock(lambda m=module, x=input: m(x), [input, *module.parameters()])
    assert served
