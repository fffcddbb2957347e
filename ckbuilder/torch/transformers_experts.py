"""Moves the experts of a transformers model onto `experts`, through that library's registries.

An experts module looks its implementation up by the name in its `config`, which it shares with the model's other
modules. transformers is never imported here: a model that has such a module has imported it.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ckbuilder.backends.torch_private import is_transformed
from ckbuilder.errors import ArgumentError
from ckbuilder.limits import MAX_EXPERTS
from ckbuilder.problem.expert_steps import SCALE_BLOCK
from ckbuilder.torch.arguments import DEVICES, DTYPES, autocast_dtype
from ckbuilder.torch.expert_layer import FP8_DTYPES, run_layer, scale_shape
from ckbuilder.torch.expert_passes import Layer
from ckbuilder.torch.gate_tracing import trace_gate
from ckbuilder.torch.interception import why_pytorchs
from ckbuilder.torch.outcomes import CONVERTED, Result

NAME = "ckbuilder"
_REGISTRIES = {
    "transformers.integrations.moe": "ALL_EXPERTS_FUNCTIONS",
    "transformers.integrations.finegrained_fp8": "ALL_FP8_EXPERTS_FUNCTIONS",
}
_PROJECTIONS = "gate_up_proj", "down_proj"
_WEIGHT_DTYPES = (*DTYPES, *FP8_DTYPES)
_ATTRIBUTE = "_ckbuilder_gating"


@dataclass
class Gating:
    """What a converted module keeps. Pickles name this class, so it may not move."""

    gate: str
    gate_layout: str
    previous: str | None
    """The implementation that `revert` puts back."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A process that unpickles the model has not called `convert`."""
        vars(self).update(state)
        _register()


def _register() -> None:
    for module_name, name in _REGISTRIES.items():
        if (registry := getattr(sys.modules.get(module_name), name, None)) is not None:
            registry.register(NAME, _forward)


def _can_take(module: Any, hidden_states: Tensor) -> bool:
    """The module may belong to another model with the same `config`, or have been given another type since."""
    if getattr(module, _ATTRIBUTE, None) is None or module.down_proj.dtype not in _WEIGHT_DTYPES or is_transformed():
        return False
    return torch.compiler.is_compiling() or why_pytorchs((hidden_states, module.down_proj)) is None


def _stock_forward(module: Any) -> Callable[..., Tensor]:
    """transformers' usual implementation, or for float64, which that lacks, its other one."""
    module_name, name = list(_REGISTRIES.items())[hasattr(module, "down_proj_scale_inv")]
    implementation = "batched_mm" if module.down_proj.dtype is torch.float64 else "grouped_mm"
    forward: Callable[..., Tensor] = getattr(sys.modules[module_name], name)[implementation]
    return forward


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if not _can_take(module, hidden_states):
        return _stock_forward(module)(module, hidden_states, top_k_index, top_k_weights)
    (gate_up, down), gating = _weights(module), getattr(module, _ATTRIBUTE)
    biases = (module.gate_up_proj_bias, module.down_proj_bias) if module.has_bias else (None, None)
    if down.dtype in FP8_DTYPES:
        x, scales = hidden_states, (module.gate_up_proj_scale_inv, module.down_proj_scale_inv)
    else:
        x, scales = hidden_states.to(autocast_dtype(hidden_states) or down.dtype), (None, None)
    tensors = x, gate_up, down, top_k_weights, biases[0], biases[1], scales[0], scales[1], top_k_index
    return run_layer(Layer(*tensors, gating.gate, gating.gate_layout)).to(hidden_states.dtype)


def _weights(module: Any) -> tuple[Tensor, Tensor]:
    """As (E, outputs, inputs)."""
    gate_up, down = module.gate_up_proj, module.down_proj
    return (gate_up.mT, down.mT) if module.is_transposed else (gate_up, down)


def _is_experts(module: nn.Module) -> bool:
    return all(name in vars(module) for name in ("config", "has_gate", "has_bias", "is_transposed"))


def _gating(module: Any) -> tuple[str, str]:
    """Raises `ArgumentError` with the reason why the module cannot be converted."""
    if not module.has_gate or getattr(module, "has_post_expert_norm", False):
        raise ArgumentError("its experts have no gate" if not module.has_gate else "each of its experts ends in a norm")
    for name, weight in zip(_PROJECTIONS, _weights(module), strict=True):
        if weight.dtype not in _WEIGHT_DTYPES or weight.device.type not in DEVICES or len(weight) > MAX_EXPERTS:
            raise ArgumentError(
                f"the kernels do not take its {len(weight)} experts of {weight.dtype} on {weight.device}"
            )
        if weight.dtype not in FP8_DTYPES:
            continue
        scale, block = getattr(module, f"{name}_scale_inv", None), tuple(getattr(module, "block_size", None) or ())
        if scale is None or tuple(scale.shape) != scale_shape(weight) or block != (SCALE_BLOCK, SCALE_BLOCK):
            raise ArgumentError(f"its fp8 weights are not scaled in blocks of {SCALE_BLOCK} x {SCALE_BLOCK}")
        if getattr(module, "activation_scheme", "dynamic") != "dynamic":
            raise ArgumentError("its activations have static scales")
    try:
        return trace_gate(module._apply_gate)
    except ArgumentError as error:
        raise ArgumentError(f"its gate cannot be fused: {error}") from None


def _by_config(model: nn.Module) -> list[list[Any]]:
    sharing: dict[int, list[Any]] = {}
    for module in filter(_is_experts, model.modules()):
        sharing.setdefault(id(module.config), []).append(module)
    return list(sharing.values())


def convert_experts(model: nn.Module) -> None:
    """Modules that share a `config` are converted together, or not at all."""
    for modules in _by_config(model):
        config = modules[0].config
        try:
            gatings = list(map(_gating, modules))
        except ArgumentError:
            continue
        previous = config._experts_implementation
        if previous == NAME:  # These modules were converted before, or else another model with this `config` was.
            previous = getattr(modules[0], _ATTRIBUTE).previous if _is_converted(modules[0]) else "eager"
        for module, gating in zip(modules, gatings, strict=True):
            setattr(module, _ATTRIBUTE, Gating(*gating, previous))
        _register()
        config._experts_implementation = NAME


def revert_experts(model: nn.Module) -> None:
    for module in filter(_is_experts, model.modules()):
        experts: Any = module
        if _is_converted(experts):
            experts.config._experts_implementation = getattr(experts, _ATTRIBUTE).previous
        vars(experts).pop(_ATTRIBUTE, None)


def _is_converted(module: Any) -> bool:
    return _ATTRIBUTE in vars(module) and module.config._experts_implementation == NAME


def experts_result(module: nn.Module) -> Result | None:
    """For `report`. It is None for any other module."""
    if not _is_experts(module):
        return None
    if _is_converted(module):
        return CONVERTED
    try:
        _gating(module)
    except ArgumentError as error:
        return "left", str(error)
    return "left", "convert has not been called on it, or could not take all the experts that share its config"
