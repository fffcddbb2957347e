"""Reading `MIOpenDriver` command lines, alone or in a log."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import ValidationError

from ckbuilder.errors import ProblemFileError
from ckbuilder.limits import MAX_COMMANDS_LENGTH, MAX_LINE_LENGTH, MAX_PROBLEMS
from ckbuilder.problem.entries import Entry, explain
from ckbuilder.problem.models import ProblemDescriptor
from ckbuilder.problem.spelling import quote, suggest

COMMAND = re.compile(r"MIOpenDriver(?:\.exe)?[:\s\"'`,\\]+(?=conv|CB?AInfer)", re.IGNORECASE)

_DTYPES = {
    "conv": "fp32",
    "convfp32": "fp32",
    "convfp16": "fp16",
    "convbfp16": "bf16",
    "convint8": "int8",
    "convfp8": "fp8",
}
# short:long:default, for the flags that define the problem.
_DEFINING = """
    _:spatial_dim:2  n:batchsize:100  c:in_channels:3  k:out_channels:32  g:group_count:1
    !:in_d:32  H:in_h:32  W:in_w:32  @:fil_d:3  y:fil_h:3  x:fil_w:3
    #:conv_stride_d:1  u:conv_stride_h:1  v:conv_stride_w:1  ^:dilation_d:1  l:dilation_h:1  j:dilation_w:1
    $:pad_d:0  p:pad_h:0  q:pad_w:0  z:pad_mode:default  m:mode:conv  F:forw:0  b:bias:0
    %:trans_output_pad_d:0  Y:trans_output_pad_h:0  X:trans_output_pad_w:0  I:in_layout:  f:fil_layout:  O:out_layout:
    Z:tensor_vect:0  L:vector_length:1  U:in_cast_type:-1  R:wei_cast_type:-1  T:out_cast_type:-1
"""
# These steer the driver's own run. `math_type` can permit TF32, which true fp32 satisfies too.
_STEERING = """
    i:iter:  t:time:  w:wall:  V:verify:  C:verification_cache:  s:search:  S:solution:  P:printconv:  r:pad_val:
    o:dump_output:  d:in_data:  e:weights:  a:in_bias:  D:dout_data:  G:gpualloc:  ~:gpubuffer_check:
    N:init_output_nan:  &:tuning_policy:  J:use_hip_graph:  M:math_type:
"""
_FLAGS = [flag.split(":") for flag in (_DEFINING + _STEERING).split()]
_LONG_NAMES = {spelling: long for short, long, _ in _FLAGS for spelling in (f"-{short}", f"--{long}")}
_DEFAULTS = {long: default for _, long, default in _FLAGS}

_DIRECTIONS = {
    "conv": {1: "forward", 2: "backward_data", 4: "backward_weight"},
    "trans": {1: "backward_data", 2: "forward", 4: "backward_weight"},
}
_OLD_LOGS = {
    "miopenConvolutionForward": "1",
    "miopenConvolutionBackwardData": "2",
    "miopenConvolutionBackwardWeights": "4",
}


def read_log(lines: Iterable[str], stem: str) -> tuple[list[Entry], list[str]]:
    """The distinct problems of a log with their counts, and why each other convolution was left out."""
    counts: Counter[ProblemDescriptor] = Counter()
    names: dict[ProblemDescriptor, str] = {}
    refusals: dict[str, list[int]] = {}  # For each reason: its first line, and how many have it.
    for (command, old_mask, logged), (number, count) in _commands(lines).items():
        try:
            problems = _problems(_words(command), old_mask, logged)
        except (ProblemFileError, ValidationError) as error:
            reason = explain(error) if isinstance(error, ValidationError) else str(error)
            refusals.setdefault(reason, [number, 0])[1] += count
            continue
        for problem in problems:
            counts[problem] += count
            names.setdefault(problem, f"{stem}:{number}/{problem.direction}")
    return [Entry(problem, names[problem], count) for problem, count in counts.items()], [
        f"line {first}{f' and {count - 1} more' * (count > 1)}: {reason}" for reason, (first, count) in refusals.items()
    ]


def _commands(lines: Iterable[str]) -> dict[tuple[str, str | None, bool], list[int]]:
    """Each different command, with the directions that an old log implies and whether MIOpen wrote it; and for each,
    its first line and its count. This is far quicker than understanding them, so the limits come first."""
    found: dict[tuple[str, str | None, bool], list[int]] = {}
    held = 0
    for number, line in _joined(lines):
        if "miopendriver" not in line.lower():
            continue
        prefix, *commands = COMMAND.split(line)
        old_mask = next((mask for function, mask in _OLD_LOGS.items() if function in prefix), None)
        for command in commands:
            tally = found.setdefault((command, old_mask, "LogCmd" in prefix or old_mask is not None), [number, 0])
            held += 0 if tally[1] else len(command)
            tally[1] += 1
        if len(found) > MAX_PROBLEMS or held > MAX_COMMANDS_LENGTH:
            raise ProblemFileError(
                f"line {number}: expected at most {MAX_PROBLEMS} different commands, "
                f"of {MAX_COMMANDS_LENGTH} characters together"
            )
    return found


def _joined(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Lines with their numbers, continued after a backslash as a shell does."""
    held: list[str] = []
    number = length = 0
    for number, line in enumerate(lines, 1):
        length += len(line)
        if length > MAX_LINE_LENGTH:
            raise ProblemFileError(
                f"line {number - len(held)}: expected at most {MAX_LINE_LENGTH} characters in a line"
            )
        held.append(line.rstrip().removesuffix("\\"))
        if not line.rstrip().endswith("\\"):
            yield number + 1 - len(held), " ".join(held)
            held, length = [], 0
    yield number + 1 - len(held), " ".join(held)


def _words(command: str) -> tuple[str, ...]:
    """The driver's arguments, without colours, quotes, list punctuation, or what a shell would take for itself."""
    command = re.sub(r"\x1b\[[\d;]*m|\\", "", command)
    command = re.split(r"\d?>|[|;<]|\s[&#]", command, maxsplit=1)[0]
    return tuple(re.sub(r"[\"'`,\[\]()]", " ", command).split())


def _flags(words: tuple[str, ...]) -> dict[str, str]:
    flags = {}
    remaining = iter(words)
    for word in remaining:
        if word.startswith("$"):  # An unexpanded variable.
            continue
        if not word.startswith("-") and not any(later in _LONG_NAMES for later in remaining):
            break  # Prose, or a progress bar, after the command.
        if word not in _LONG_NAMES:
            known = (name for name in _LONG_NAMES if name.startswith("--"))
            hint = f"; {suggest(word, known)}" if word.startswith("--") else ""
            raise ProblemFileError(f"expected one of the driver's flags; got {quote(word)}{hint}")
        if (value := next(remaining, None)) is None:
            raise ProblemFileError(f"{word} has no value")
        flags[_LONG_NAMES[word]] = value
    return flags


class _Command:
    """One command's flags, over the driver's defaults."""

    def __init__(self, flags: dict[str, str]) -> None:
        self.flags = _DEFAULTS | flags
        self.rank = int(self.choice("spatial_dim", ("2", "3")))

    def number(self, flag: str) -> int:
        if not re.fullmatch(r"[-+]?\d{1,20}", self.flags[flag]):
            raise ProblemFileError(f"--{flag}: expected a whole number; got {quote(self.flags[flag])}")
        return int(self.flags[flag])

    def axes(self, flag: str) -> list[int]:
        return [self.number(f"{flag}_{axis}") for axis in "dhw"[-self.rank :]]

    def choice(self, flag: str, known: Iterable[str]) -> str:
        for value in known:
            if value.lower() == self.flags[flag].lower():
                return value
        raise ProblemFileError(
            f"--{flag}: we can honour {', '.join(filter(None, known))}; got {quote(self.flags[flag])}"
        )

    def layouts(self) -> dict[str, str]:
        pixels, taps = "DHW"[-self.rank :], "ZYX"[-self.rank :]
        first, last = f"NC{pixels}", f"N{pixels}C"
        image, weight, output = (self.choice(f"{x}_layout", ("", first, last)) or first for x in ("in", "fil", "out"))
        if image != output:
            raise ProblemFileError(f"expected the same --in_layout and --out_layout; got {image} and {output}")
        weight_layout = f"KC{taps}" if weight == first else f"K{taps}C"
        return {"layout": image} if weight == image else {"layout": image, "weight_layout": weight_layout}

    def geometry(self, transposed: bool, logged: bool) -> dict[str, Any]:
        size, taps, stride, dilation, padding = map(self.axes, ("in", "fil", "conv_stride", "dilation", "pad"))
        c, k, groups = self.number("in_channels"), self.number("out_channels"), max(self.number("group_count"), 1)
        pad_mode = self.choice("pad_mode", ("default", "same", "valid"))
        if min(stride) < 1:
            raise ProblemFileError(f"expected strides of at least 1; got {stride}")
        if transposed:  # The ordinary convolution that leads back from this one's output.
            c, k = k * groups if logged else k, c  # MIOpen logs -k per group, but the driver reads it as the total.
            extra = self.axes("trans_output_pad")
            if any(not 0 <= e < s for e, s in zip(extra, stride, strict=True)):
                raise ProblemFileError(f"expected output padding below the stride {stride}; got {extra}")
            axes = zip(size, taps, stride, dilation, padding, extra, strict=True)
            size = [s * (n - 1) + d * (t - 1) + 1 - 2 * p + e for n, t, s, d, p, e in axes]
            if min(size) < 1:
                raise ProblemFileError(f"padding {padding} leaves this transposed convolution an output of size {size}")
        elif pad_mode != "default" and {1} in (set(dilation), set(taps)):
            same = [max(t - (n % s or s), 0) // 2 for n, t, s in zip(size, taps, stride, strict=True)]
            padding = same if pad_mode == "same" else [0] * self.rank
        return {
            "batch": self.number("batchsize"),
            "groups": groups,
            "in_channels": c,
            "out_channels": k,
            "input_size": size,
            "filter_size": taps,
            "stride": stride,
            "dilation": dilation,
            "padding": padding,
        }


def _problems(words: tuple[str, ...], old_mask: str | None, logged: bool) -> tuple[ProblemDescriptor, ...]:
    if words[0].lower() not in _DTYPES:
        raise ProblemFileError(f"we can honour the commands {', '.join(_DTYPES)}; got {quote(words[0])}")
    flags = {"forw": old_mask or "0"} | _flags(words[1:])
    if max(map(len, flags.values())) > 4096:
        raise ProblemFileError("expected values of at most 4096 characters")
    dtype, command = _DTYPES[words[0].lower()], _Command(flags)
    command.choice("tensor_vect", ("0",))
    command.choice("vector_length", ("1",))
    for array in ("in", "wei", "out"):
        command.choice(f"{array}_cast_type", ("-1", dtype))
    mode = command.choice("mode", _DIRECTIONS)
    mask = int(command.choice("forw", tuple("01234567"))) or 7
    fields = {"dtype": dtype, **command.layouts(), **command.geometry(mode == "trans", logged)}
    epilogue = "acc + bias" if command.number("bias") else None
    return tuple(
        ProblemDescriptor.model_validate({**fields, "direction": direction, "epilogue": epilogue if bit == 1 else None})
        for bit, direction in _DIRECTIONS[mode].items()
        if mask & bit
    )
