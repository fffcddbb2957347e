"""Runs a model with zeros in place of our kernels' results, to learn which calls it makes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ckbuilder.backends import compile_kernels
from ckbuilder.backends import torch_private as private
from ckbuilder.errors import ArgumentError, CkBuilderError
from ckbuilder.kernel import Kernel
from ckbuilder.problem import GroupedGemmDescriptor, Problem, ProblemDescriptor
from ckbuilder.targets import Target
from ckbuilder.torch import fusion
from ckbuilder.torch.calls import Request, Visitor, image_shape, rehearsing, start_compiling
from ckbuilder.torch.conversion import check_model, converted
from ckbuilder.torch.modes import OwnMode
from ckbuilder.torch.registration import OPERATORS
from ckbuilder.torch.undo import undone
from ckbuilder.tuning.declared import even_shares


class _Rehearsal(OwnMode, private.TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode follows the backward pass into autograd's threads."""

    def __init__(self, visit: Visitor) -> None:
        super().__init__()
        self._visit = visit

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = OPERATORS.get(func)
        if operator is None:
            with rehearsing(self._visit):
                return func(*args, **kwargs or {})
        request, out = operator.rehearse(*operator.split(args))
        for result in _tensors_in(out):
            result.zero_()
        self._visit(request, out)
        return out


def _tensors_in(value: Any) -> list[Tensor]:
    return [each for each in private.tree_leaves(value) if isinstance(each, Tensor)]


def _rehearse(
    model: Callable[..., Any], example: Any, keywords: dict[str, Any], backward: bool, visit: Visitor
) -> None:
    inputs = example if isinstance(example, tuple) else (example,)
    with undone() as leaves, _Rehearsal(visit):
        outputs = [each for each in _tensors_in(model(*inputs, **keywords)) if each.requires_grad]
        # A whole step has run its own backward pass, and may return the loss.
        if backward and outputs and (isinstance(model, nn.Module) or not leaves.freed_a_graph):
            wanted = [each for each in (*leaves.used.values(), *_tensors_in((inputs, keywords))) if each.requires_grad]
            torch.autograd.grad(outputs, wanted, [torch.zeros_like(each) for each in outputs], allow_unused=True)


def precompile(model: Callable[..., Any], example_input: Any = (), *more_examples: Any, **keywords: Any) -> None:
    """Compile, on all cores, the kernels that a model needs for these examples, if it is converted or `enable` is on.

    `model` is a module, or any callable that runs one: a method, or a whole step. An example is the one positional
    input, or a tuple of them. `keywords` are passed along with each example.

    Call it as the steps will run: in the same mode, autocast and `no_grad`. With gradients on, it covers the backward
    pass too.
    """
    if not callable(model):
        raise ArgumentError(f"model: expected a torch.nn.Module or another callable; got {type(model).__name__}")
    if not private.CAN_REHEARSE:  # The kernels then compile when they are first called.
        return
    needed: dict[Target, list[Kernel]] = {}

    def visit(request: Request, out: Tensor | None) -> None:
        choice = start_compiling(request, out)
        needed.setdefault(choice.target, []).extend(choice.kernels)

    for example in (example_input, *more_examples):
        _rehearse(model, example, keywords, True, visit)
    for target, kernels in needed.items():
        compile_kernels(kernels, target)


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
    batch, channels, *size = image_shape(problem, operands, out)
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
    if not private.CAN_REHEARSE:
        raise CkBuilderError(f"PyTorch {torch.__version__} lacks the dispatch modes with which calls are listed")
    found: list[Problem] = []

    def visit(request: Request, out: Tensor | None) -> None:
        """The calls inside an expert layer, which come with no result, and causal convolutions are not listed."""
        if out is not None and request[0].problem.op != "causal_conv":
            found.append(_declared(request, out))

    with converted(model), fusion.suspended(), torch.enable_grad():
        _rehearse(model, example_input, {}, backward, visit)
    return found
