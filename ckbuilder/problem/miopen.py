"""The problems that `MIOpenDriver` commands describe, alone or in a log."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError

from ckbuilder.errors import ProblemFileError
from ckbuilder.limits import MAX_COMMANDS_LENGTH, MAX_PROBLEMS
from ckbuilder.problem.entries import Entry, explain
from ckbuilder.problem.miopen_flags import DEFAULTS, DEPTH_GEOMETRY, DTYPES, GEOMETRY, LONG_NAMES, SIZES
from ckbuilder.problem.miopen_log import OLD_CALLERS, SEARCH, Command, find_commands
from ckbuilder.problem.models import ProblemDescriptor
from ckbuilder.problem.spelling import quote, suggest

_DIRECTIONS = {
    "conv": {1: "forward", 2: "backward_data", 4: "backward_weight"},
    "trans": {1: "backward_data", 2: "forward", 4: "backward_weight"},
}


def read_log(lines: Iterable[str], stem: str) -> tuple[list[Entry], list[str]]:
    """The distinct problems of a log with their counts, and why each other convolution was left out."""
    runs: Counter[ProblemDescriptor] = Counter()
    searches: Counter[ProblemDescriptor] = Counter()
    names: dict[ProblemDescriptor, str] = {}
    refusals: dict[str, list[int]] = {}  # For each reason: its first line, and how many have it.
    for command, (number, count) in _tally(lines).items():
        try:
            problems = _problems(command)
        except (ProblemFileError, ValidationError) as error:
            reason = explain(error) if isinstance(error, ValidationError) else str(error)
            refusals.setdefault(reason, [number, 0])[1] += count
            continue
        for problem in problems:
            (searches if command.caller == SEARCH else runs)[problem] += count
            names.setdefault(problem, f"{stem}:{number}/{problem.direction}")
    # A search for a solver precedes a layer's run, and is no further use of it.
    entries = [Entry(problem, name, runs[problem] or searches[problem]) for problem, name in names.items()]
    return entries, [
        f"line {first}{f' and {count - 1} more' * (count > 1)}: {reason}" for reason, (first, count) in refusals.items()
    ]


def _tally(lines: Iterable[str]) -> dict[Command, list[int]]:
    """Each different command's first line and count. This is quicker than understanding them, so limits come first."""
    found: dict[Command, list[int]] = {}
    held = 0
    for number, command in find_commands(lines):
        tally = found.setdefault(command, [number, 0])
        held += 0 if tally[1] else len(command.arguments)
        tally[1] += 1
        if len(found) > MAX_PROBLEMS or held > MAX_COMMANDS_LENGTH:
            raise ProblemFileError(
                f"line {number}: expected at most {MAX_PROBLEMS} different commands, "
                f"of {MAX_COMMANDS_LENGTH} characters together"
            )
    return found


def _flags(words: list[str]) -> dict[str, str]:
    flags = {}
    remaining = iter(words)
    for word in remaining:
        if word.startswith("$"):  # An unexpanded variable.
            continue
        if word not in LONG_NAMES:
            known = (name for name in LONG_NAMES if name.startswith("--"))
            hint = suggest(word, known) if word.startswith("--") else "is the line cut, wrapped or garbled there?"
            raise ProblemFileError(f"expected one of the driver's flags; got {quote(word)}; {hint}")
        if (value := next(remaining, None)) is None:
            raise ProblemFileError(f"{word} has no value; is the line cut there?")
        flags[LONG_NAMES[word]] = value
    return flags


def _check_whole(command: Command, flags: dict[str, str]) -> None:
    """Refuse a command in which the driver's defaults would stand in for flags that were lost."""
    if command.caller:
        is_3d = flags.get("spatial_dim", "3" if "in_d" in flags else "2") == "3"
        # The last of these shows that the number before it was not cut.
        required = [*GEOMETRY, *DEPTH_GEOMETRY * is_3d, "mode", "time" if command.caller in OLD_CALLERS else "forw"]
        cause = "MIOpen logs every flag, so the line is cut or wrapped"
    elif command.sign_of_cut:
        required, cause = [*SIZES, "forw"], f"{command.sign_of_cut}, so the line seems cut"
    elif command.has_other_text and flags.keys().isdisjoint(GEOMETRY + DEPTH_GEOMETRY):
        raise ProblemFileError("expected the flags of a problem; this text only mentions the driver")
    else:
        return
    if missing := [flag for flag in required if flag not in flags]:
        raise ProblemFileError(f"--{missing[0]} is missing; {cause}")


class _Flags:
    """One command's flags, over the driver's defaults."""

    def __init__(self, flags: dict[str, str]) -> None:
        self.flags = DEFAULTS | flags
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


def _problems(command: Command) -> tuple[ProblemDescriptor, ...]:
    sub_command, *words = command.arguments.split()
    if sub_command.lower() not in DTYPES:
        raise ProblemFileError(f"we can honour the commands {', '.join(DTYPES)}; got {quote(sub_command)}")
    given = _flags(words)
    _check_whole(command, given)
    if max(map(len, given.values()), default=0) > 4096:
        raise ProblemFileError("expected values of at most 4096 characters")
    dtype, flags = DTYPES[sub_command.lower()], _Flags({"forw": OLD_CALLERS.get(command.caller or "", "0")} | given)
    flags.choice("tensor_vect", ("0",))
    flags.choice("vector_length", ("1",))
    for array in ("in", "wei", "out"):
        flags.choice(f"{array}_cast_type", ("-1", dtype))
    mode = flags.choice("mode", _DIRECTIONS)
    mask = int(flags.choice("forw", tuple("01234567"))) or 7
    fields = {"dtype": dtype, **flags.layouts(), **flags.geometry(mode == "trans", command.caller is not None)}
    epilogue = "acc + bias" if flags.number("bias") else None
    return tuple(
        ProblemDescriptor.model_validate({**fields, "direction": direction, "epilogue": epilogue if bit == 1 else None})
        for bit, direction in _DIRECTIONS[mode].items()
        if mask & bit
    )
