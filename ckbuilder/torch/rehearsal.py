"""Runs a model with zeros in place of our kernels' results, to learn which calls it makes."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ckbuilder.backends.service import compile_pool
from ckbuilder.builder import ConvolutionBuilder
from ckbuilder.problem import Direction, GroupedGemmDescriptor, Problem, ProblemDescriptor
from ckbuilder.torch.calls import Request
from ckbuilder.torch.conversion import check_model, convert
from ckbuilder.torch.registration import OPERATORS
from ckbuilder.tuning.declared import even_shares

Visitor = Callable[[Request, Tensor], None]


class _Rehearsal(TorchDispatchMode):
    """A dispatch mode follows the backward pass into autograd's threads."""

    def __init__(self, visit: Visitor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._visit = visit

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = OPERATORS.get(func)
        if operator is None:
            return func(*args, **kwargs or {})
        tensors, constants = operator.split(args)
        out = operator.empty(tensors, *constants).zero_()
        self._visit(operator.request(tensors, *constants), out)
        return out


def _rehearse(model: nn.Module, example_input: Any, backward: bool, visit: Visitor) -> None:
    """Leaves the model's buffers and gradients, and the random generators, as they were."""
    inputs = example_input if isinstance(example_input, tuple) else (example_input,)
    leaves = [each for each in (*model.parameters(), *tree_leaves(inputs)) if isinstance(each, Tensor)]
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    with torch.random.fork_rng({each.device.index for each in leaves if each.is_cuda}), _Rehearsal(visit):
        result = torch.func.functional_call(model, buffers, inputs)
        outputs = [each for each in tree_leaves(result) if isinstance(each, Tensor) and each.requires_grad]
        if backward and outputs:
            wanted = [each for each in leaves if each.requires_grad]
            torch.autograd.grad(outputs, wanted, [torch.zeros_like(each) for each in outputs], allow_unused=True)


def precompile(model: nn.Module, example_input: Any) -> None:
    """Compile, on all cores, the kernels that a converted model needs for this input (a tuple, if it takes several).

    Call it as the steps will run: in the same mode, autocast and `no_grad`. With gradients on, it covers the backward
    pass too.
    """
    check_model(model)
    seen: set[Any] = set()
    jobs: dict[str, Future[Any]] = {}

    def visit(request: Request, out: Tensor) -> None:
        shared, operands, named = request
        kind = shared, *[(each.shape, each.stride(), each.dtype) for each in (*operands, *named.values(), out)]
        if kind not in seen and out.numel():
            seen.add(kind)
            # An instance describes its latest call, so each call gets its own.
            instance = ConvolutionBuilder(shared.problem, shared.target).build()
            instance.check(*operands, out=out, **named)
            if (source := instance.source) not in jobs:
                jobs[source] = pool.submit(lambda: instance.resources)

    with compile_pool() as pool:
        _rehearse(model, example_input, True, visit)
        for job in jobs.values():
            job.result()


def _declared(request: Request, out: Tensor) -> Problem:
    """The call's problem with every size, in the layout that its memory has."""
    instance, operands, named = request
    problem = instance.problem
    if isinstance(problem, GroupedGemmDescriptor):
        (a, b), ends = operands, named["offsets"]
        groups, (m, k), n = len(ends), a.shape, b.shape[-1]
        shares = even_shares(m if b.dim() == 3 else k, groups)
        layout = "".join("R" if each.stride(-1) == 1 else "C" for each in (a, b, out))
        sizes = [(share, n, k) if b.dim() == 3 else (m, n, share) for share in shares]
        return problem.model_copy(update={"layout": layout, "sizes": sizes})
    makes_image = problem.op == "column_to_image" or getattr(problem, "direction", None) is Direction.BACKWARD_DATA
    batch, channels, *size = (out if makes_image else operands[0]).shape
    update: dict[str, Any] = {"batch": batch, "input_size": size}
    if not isinstance(problem, ProblemDescriptor):
        update["channels"] = channels
    elif len(size) > 1 and out.stride(1) == 1 and out.stride(-1) == out.shape[1] and operands[0].stride(1) == 1:
        update["layout"] = f"N{'DHW'[-len(size) :]}C"
    return problem.model_copy(update=update)


def problems(model: nn.Module, example_input: Any, *, backward: bool = False) -> list[Problem]:
    """A descriptor, with all its sizes, for each call of a layer in turn. With `backward`, the gradients' follow.

    The model need not be converted, and is left as it was. Nothing is compiled.
    """
    check_model(model)
    found: list[Problem] = []
    classes = {module: type(module) for module in model.modules()}
    try:
        with torch.enable_grad():  # Which also lists a fused model's layers one by one.
            _rehearse(convert(model), example_input, backward, lambda call, out: found.append(_declared(call, out)))
    finally:
        for module, own in classes.items():
            module.__class__ = own
    return found
