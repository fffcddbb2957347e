"""Lists the public interface as one fact a line, so that two releases can be compared as sets."""

import dataclasses
import enum
import inspect

import pydantic
import typer

import ckbuilder
from ckbuilder.cli import app


def parameter_facts(name, function):
    """Each parameter's keyword, position and default, as far as a caller can depend on them."""
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{name} takes {parameter.kind.description} arguments"
            continue
        if parameter.name == "self":
            continue
        if parameter.kind != parameter.POSITIONAL_ONLY:
            yield f"{name} takes the keyword {parameter.name}"
        if parameter.kind != parameter.KEYWORD_ONLY:
            yield f"{name} takes {parameter.name} at position {position}"
        if parameter.default is parameter.empty:
            yield f"{name} requires {parameter.name}"
        else:
            yield f"{name} defaults to {parameter.name}={parameter.default!r}"


def class_facts(name, cls):
    for base in cls.__mro__[1:]:
        if issubclass(base, BaseException):
            yield f"{name} is a {base.__name__}"
    if issubclass(cls, enum.Enum):
        yield from (f"{name}.{key} is {member.value!r}" for key, member in cls.__members__.items())
    elif issubclass(cls, pydantic.BaseModel):
        for key, field in cls.model_fields.items():
            yield f"{name} has the field {key}"
            yield f"{name} requires {key}" if field.is_required() else f"{name} defaults to {key}={field.default!r}"
    elif dataclasses.is_dataclass(cls):
        yield from (f"{name} has the field {each.name}" for each in dataclasses.fields(cls) if each.name[0] != "_")
    elif cls in (ckbuilder.ConvolutionBuilder, ckbuilder.Instance):
        for key, member in inspect.getmembers(cls):
            if not key.startswith("_"):
                yield f"{name} has {key}"
                if inspect.isfunction(member):
                    yield from parameter_facts(f"{name}.{key}", member)


def module_facts(module):
    for key in module.__all__:
        name, member = f"{module.__name__}.{key}", getattr(module, key)
        yield f"{name} exists"
        if inspect.isclass(member):
            yield from class_facts(name, member)
        elif inspect.isfunction(member):
            yield from parameter_facts(name, member)


def command_facts():
    root = typer.main.get_command(app)
    for name, command in {"ckbuilder": root, **root.commands}.items():
        yield f"command {name} exists"
        for parameter in command.params:
            if parameter.param_type_name == "option":
                kind = "switch" if parameter.is_flag else "option"
                yield from (f"command {name} has the {kind} {flag}" for flag in parameter.opts)
                if parameter.required:
                    yield f"command {name} requires {parameter.opts[0]}"


def core_facts(scratch):
    """Classes that are only ever returned are reached through a call, since their modules are private."""
    problem = {"op": "im2col", "layout": "NHWC", "dtype": "fp32", "batch": 1, "channels": 4}
    problem |= {"input_size": 5, "filter_size": 2}
    yield from module_facts(ckbuilder)
    yield from module_facts(ckbuilder.problem)
    yield from parameter_facts("ckbuilder.ConvolutionBuilder", ckbuilder.ConvolutionBuilder)
    yield from class_facts("Resources", type(ckbuilder.ConvolutionBuilder(problem, "host").build().resources[0]))
    yield from class_facts("Outcome", type(ckbuilder.compile([problem], "host", scratch)[0]))
    yield from command_facts()


def torch_facts():
    import torch

    yield from module_facts(ckbuilder.torch)
    yield from class_facts("a row of report", type(ckbuilder.torch.report(torch.nn.Conv2d(1, 1, 1))[0]))
