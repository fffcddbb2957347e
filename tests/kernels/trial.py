"""One call, told in full as JSON, and its check. To repeat one: `cd tests; python -m kernels.trial 'JSON'`.

Arrays are made and judged in NumPy wherever the kernels run, so that many processes can share one GPU.
"""

import json
import math
import os
import sys
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from random import Random
from unittest import mock

import numpy as np

from ckbuilder import ConvolutionBuilder, DataType, Instance, UnsupportedProblem, parse_problem
from ckbuilder.binding import Reader, bind
from ckbuilder.families import rank
from ckbuilder.reference import Case, NumpyArrays, make_case
from ckbuilder.reference.random_case import Draws
from ckbuilder.selection import choose
from ckbuilder.targets import parse_target
from kernels.guarded import Guarded, download, same_bits


@dataclass
class Trial:
    problem: dict
    """With every size."""
    target: str = "host"
    library: str = "numpy"
    """Or cupy, torch:cpu or torch:cuda."""
    order: str = ""
    """In which the host runs a block's threads."""
    open: list = field(default_factory=list)
    """Fields that the builder is not told."""
    form: str = "list"
    spare_rows: int = 0
    """Packed rows past the last end."""
    accumulate: bool = False
    names: dict = field(default_factory=dict)
    """For names in expressions: [0 for a_op, 1 for b_op or -1, the kind, the type]."""
    views: dict = field(default_factory=dict)
    """For the operands (a, b, c and d), out, offsets and the names."""
    wildcard: bool = False
    """Whether a random candidate is tried beside each family's best."""
    seed: int = 0

    def __repr__(self):
        defaults = asdict(Trial({}))
        return json.dumps({name: value for name, value in asdict(self).items() if value != defaults[name]})


class _RememberingCase(Case):
    """Works the reference out once for all candidates."""

    @cached_property
    def _remembered(self):
        return [list(Case._blocks(self, position)) for position in range(len(self.storages))]

    def _blocks(self, position):
        return iter(self._remembered[position])


def _each(function, value):
    return [function(each) for each in value] if isinstance(value, list) else function(value)


def _results(returned):
    return returned if isinstance(returned, tuple) else (returned,)


def _argument(trial, case, role, kind, dtype, draw, random):
    if kind == "integer":
        return random.randint(-3, 3)
    element = DataType(dtype).element(parse_target(trial.target).fp8)
    made = []
    # An epilogue's arrays go with the result before its gate.
    for storage in (storages[role] for storages in replace(case, judged=1).storages):
        shape = {
            "scalar": (),
            "single": (1,),
            "vector": (math.prod(storage.extents(storage.channels)),),
            "array": storage.shape,
            "partial": tuple(random.choice([1, size]) for size in storage.shape),
            "expert": (len(trial.problem.get("sizes", ())), *(random.choice([1, 1, n]) for n in storage.shape)),
        }[kind]
        made.append(draw(shape, element))
    return made if isinstance(case.operands[0], list) and kind != "scalar" else made[0]


class Arrangement:
    """A trial's arrays, placed in their views, and the reference for them."""

    def __init__(self, trial):
        self.trial, self.random, arrays = trial, Random(trial.seed), NumpyArrays()
        options = {"seed": trial.seed, "form": trial.form, "kinds": dict.fromkeys(trial.names, "number")}
        case = make_case(parse_problem(trial.problem), trial.target, arrays=arrays, **options)
        draw, named = Draws(arrays, trial.seed + 1), dict(case.arguments)
        for name, (role, kind, dtype) in trial.names.items():
            if kind != "number":
                named[name] = _argument(trial, case, role, kind, dtype, draw, self.random)
        if trial.spare_rows:
            named["offsets"] = np.minimum(named["offsets"], max(int(named["offsets"][-1]) - trial.spare_rows, 0))
        operands = [self.place(name, value) for name, value in zip("abcd", case.operands, strict=False)]
        placed = {name: self.place(name, x) for name, x in named.items() if not isinstance(x, int | float)}

        def taken(attribute):
            def take(value):
                return _each(lambda each: getattr(each, attribute), value)

            return tuple(map(take, operands)), named | {name: take(value) for name, value in placed.items()}

        self.operands, self.named = taken("array")
        changes = dict(zip(("operands", "arguments"), taken("values"), strict=True))
        if trial.accumulate:
            self.named["accumulate"] = True
            changes["initial"] = draw(case.storages[0][-1].shape, case.result_element)
        self.case = _RememberingCase(**{each.name: getattr(case, each.name) for each in fields(case)} | changes)

    def place(self, name, value):
        view = self.trial.views.get(name, "dense")
        return _each(lambda each: Guarded(each, view, self.trial.library, self.random), value)

    def fresh_out(self):
        """The guarded `out`, and what is passed for it. Every one has the same strides."""
        self.random.seed(self.trial.seed)
        out = self.place("out", self.case.blank())
        return out, _each(lambda each: each.array, out)

    def check(self, instance):
        trial, (guarded, out) = self.trial, self.fresh_out()
        size = instance.workspace_size(*self.operands, **self.named, out=out)
        workspace = self.place("workspace", np.full(size, -1, np.int8))
        returned, *further = _results(instance.run(*self.operands, **self.named, out=out, workspace=workspace.array))
        assert returned is out
        first = _each(lambda each: each.read("out"), guarded)
        workspace.read("the workspace")
        verdict = self.case.compare((first, *map(download, further)) if further else first)
        assert verdict, verdict.complaint

        leaves_rows = trial.problem.get("step") == "gate_gradient"
        if trial.accumulate or leaves_rows or "out" in trial.views or {"input_size", "filter_size"} & set(trial.open):
            guarded, out = self.fresh_out()
            instance.run(*self.operands, **self.named, out=out)
            second = _each(lambda each: each.read("out"), guarded)
        else:
            second = _each(download, _results(instance.run(*self.operands, **self.named))[0])
        pairs = zip(self.case.as_list(first), self.case.as_list(second), strict=True)
        assert all(same_bits(*pair) for pair in pairs), "a second run gave other bits"


def _usable(problem, target, arrangement):
    """The candidates for this very call. `builder.candidates()` has those for dense arrays and typical arguments."""
    arguments, _, _ = Reader(problem).describe(arrangement.operands, arrangement.fresh_out()[1], arrangement.named)
    choice = choose(bind(problem, target.fp8, arguments), target)
    return [each for each in rank(choice.bound.work, target) if each.refusal is None]


def _granted(told, target, arrangement):
    """The problem and its candidates. Only explicit requests may be refused; those are then dropped one by one."""
    while True:
        problem = parse_problem(told)
        try:
            return problem, _usable(problem, target, arrangement)
        except UnsupportedProblem:
            if told.get("implementation"):
                told = told | {"implementation": dict(list(told["implementation"].items())[:-1])}
            elif told.get("gemm") in ("xdl", "wmma"):
                told = told | {"gemm": "auto"}
            else:
                raise


def _told(trial):
    return {name: value for name, value in trial.problem.items() if name not in trial.open}


def reaches(trial, is_wanted):
    """Whether a wanted candidate can run the trial as it stands, with none of its requests dropped."""
    try:
        usable = _usable(
            parse_problem(_told(trial)), parse_target(trial.target), Arrangement(replace(trial, library="numpy"))
        )
    except UnsupportedProblem:
        return False
    return any(map(is_wanted, usable))


def check(trial, is_wanted=None):
    """Check the best candidate of every family that can run the trial, and return those candidates.

    With `is_wanted`, only candidates that it accepts are checked, and there must be one.
    """
    candidate = None
    try:
        target, arrangement = parse_target(trial.target), Arrangement(trial)
        problem, usable = _granted(_told(trial), target, arrangement)
        usable = list(filter(is_wanted, usable))
        assert usable, "no candidate is of the wanted kind, so the trial would not test what it asks for"
        chosen = list({each.family: each for each in reversed(usable)}.values())
        others = [each for each in usable if each not in chosen]
        if trial.wildcard and others:
            # Small problems are given small tiles, so the large ones of real layers need the favour.
            areas = [each.settings.get("tile_m", 128) * each.settings.get("tile_n", 128) for each in others]
            chosen += Random(trial.seed).choices(others, areas)
        # Building compiles for the call that it expects, which would be a second kernel for any other call.
        is_expected = not (trial.open or trial.views or trial.names or trial.accumulate or trial.form != "list")
        with mock.patch.dict(os.environ, CKBUILDER_HOST_ORDER=trial.order):
            for candidate in chosen:
                if is_expected:
                    arrangement.check(ConvolutionBuilder(problem, trial.target).build(candidate=candidate))
                else:
                    arrangement.check(Instance(problem, target, candidate))
    except Exception as error:
        error.add_note(f"candidate: {candidate and candidate.name}\ntrial: {trial}")
        raise
    return chosen


if __name__ == "__main__":
    print(*(f"passed: {each.name}" for each in check(Trial(**json.loads(sys.argv[1])))), sep="\n")
