"""Random trials from the whole space of problems and calls."""

import math
from dataclasses import dataclass
from random import Random

from ckbuilder import ConvolutionBuilder, Direction, Layout, parse_problem
from ckbuilder.problem.enums import weight_layouts
from ckbuilder.problem.expression import FUNCTIONS, INTEGER_FUNCTIONS, PRESETS, parse_expression
from kernels.guarded import VIEWS
from kernels.trial import Trial

HOST_TARGETS = ("host", *(f"host:gfx{n}" for n in ("942", "90a", "908", "906", "950", "1100", "1201")))
DTYPES = ("fp32", "fp16", "bf16", "fp8", "int8")
# A seed's draws depend on this list. The functions that it leaves out are checked in test_ck_operations.py.
DRAWN_FUNCTIONS = FUNCTIONS.keys() - {"floor", "fmax", "sin", "cos", "atan"}

# Functions with a pole, or that soon overflow, get arguments that keep most results decided.
_TAMED = {
    "div": "({0}) / (abs({1}) + 1)",
    "pow": "(abs({0}) + 1) ** clamp({1}, -2, 1.5)",
    "exp": "exp(min({0}, 4))",
    "log": "log(abs({0}) + 1)",
    "sqrt": "sqrt(abs({0}))",
    "rsqrt": "rsqrt(abs({0}) + 1)",
    "add": "({0} + {1})",
    "sub": "({0} - {1})",
    "mul": "({0} * {1})",
    "neg": "(-{0})",
}


def _written(function, arguments):
    return _TAMED[function].format(*arguments) if function in _TAMED else f"{function}({', '.join(arguments)})"


@dataclass
class Space:
    """A `friendly` draw is one that fast paths take: 16-bit types, dense arrays and round channel counts."""

    random: Random
    target: str
    friendly: bool

    @property
    def on_gpu(self):
        return not self.target.startswith("host")

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability, if_friendly=None):
        return self.random.random() < (if_friendly if self.friendly and if_friendly is not None else probability)

    def channels(self):
        if self.friendly:
            return self.pick(8, 16, 24, 32, 32, 64, 64, 64, 96, 128, 128, 136, 192, 256, 320)
        return self.pick(1, 2, 3, 4, 8, 16, 32, 64, *(self.random.randint(1, 80) for _ in range(6)))

    def types(self):
        types = {"dtype": self.pick("fp16", "bf16") if self.friendly else self.pick(*DTYPES)}
        return types | ({"out_dtype": self.pick(*DTYPES, "fp32", "int32")} if self.chance(0.35, 0.12) else {})

    def grouping(self):
        """Groups, and each one's input and output channels."""
        kind = self.pick("one", "one", "one", "one", "few", "small", "depthwise", "stem")
        if kind == "depthwise":
            return self.channels(), 1, 2 if self.chance(0.25, 0.1) else 1
        if kind == "small":
            width = self.pick(2, 4, 4, 8, 16, 32) if self.friendly else self.random.randint(1, 8)
            groups = self.pick(2, 4, 8, 16, 32) if self.friendly else self.random.randint(2, 12)
            return groups, width, width if self.chance(0.4, 0.8) else self.pick(2, 4, 8)
        return self.pick(2, 3) if kind == "few" else 1, self.pick(1, 3, 3, 4) if kind == "stem" else self.channels(), 0

    def axis(self, rank):
        """Taps, stride, dilation and padding."""
        taps = self.pick(1, 3, 3, 3, 2, *[5, 7][: 3 - rank]) if self.friendly else self.random.randint(1, 8 - rank)
        stride = self.pick(1, 1, 1, 2, 2, 3, 4, 7) if self.chance(0.7, 0.2) else self.pick(1, 1, 1, 2)
        dilation = self.pick(2, 2, 3, 5) if self.chance(0.35, 0.1) else 1
        usual = self.pick(*[(taps - 1) * dilation // 2] * 3, 0)
        return taps, stride, dilation, [self.random.randint(0, 4) if self.chance(0.5, 0.1) else usual for _ in "ab"]

    def window(self, op):
        rank, (groups, c, k) = self.pick(1, 2, 2, 2, 3), self.grouping()
        k = k or self.channels()
        layouts = [each for each in Layout if each.rank == rank]
        if self.chance(0, 0.75):
            layouts = [each for each in layouts if each.startswith("N") and not each.channels_first]
        axes = [self.axis(rank)] * rank if self.chance(0.2, 0.7) else [self.axis(rank) for _ in range(rank)]
        if c == 1 and groups > 1 and rank < 3 and self.chance(0.2, 0.4):  # Large depthwise filters have own kernels.
            wide = self.pick(5, 7, 7, 9, 13) if rank == 2 else self.pick(25, 31)
            axes = [(wide, 1, 1, [self.pick(wide // 2, wide // 2, 0, 1)] * 2)] * rank
        taps, stride, dilation, padding = map(list, zip(*axes, strict=True))
        batch = 0 if self.chance(0.04, 0.01) else self.pick(1, 1, 2, 3, 5)
        # The reference's time bounds the pixels: its products, and the elements of its patches and results.
        scale = 16 if self.on_gpu else 1
        gathered = groups * (math.prod(taps) * max(c, k) + 8 * max(c, k) * math.prod(stride))
        most = min(300 * scale, 1e8 * scale / (groups * c * k * math.prod(taps)), 5e5 * scale / gathered)
        side = max(most / max(batch, 1), 1) ** (1 / rank)
        sizes = []
        for each, step, spread, ends in axes:
            places = 1 if self.chance(0.1, 0.03) else max(round(side * self.random.uniform(0.4, 1.2)), 1)
            least = (places - 1) * step + (each - 1) * spread + 1 - sum(ends)
            sizes.append(max(least + self.random.randrange(step), 1))
        problem = {"op": op, "layout": self.pick(*layouts).value, **self.types(), "batch": batch, "groups": groups}
        problem |= {"input_size": sizes, "filter_size": taps, "stride": stride, "dilation": dilation}
        problem["padding"] = "same" if self.chance(0.15) else padding
        if op != "conv":
            return problem | {"channels": groups * c}
        problem |= {"direction": self.pick(*Direction).value, "in_channels": groups * c, "out_channels": groups * k}
        return problem | ({"weight_layout": self.pick(*weight_layouts(rank))} if self.chance(0.35, 0.08) else {})

    def groups(self, form):
        def ragged(multiple=1):
            longest = self.pick(0, 1, 20, 150, 700 if self.on_gpu else 150)
            return math.ceil(self.random.uniform(0, longest) / multiple) * multiple

        def side():
            return 0 if self.chance(0.04, 0.01) else self.channels()

        layout = "".join(self.pick("R", "C") for _ in "abe")
        if self.chance(0, 0.7):
            layout = "CRR" if form == "ragged" else self.pick("RCR", "RRR")
        m, n, k, count = side(), side(), side(), self.pick(1, 2, 3, 4, 5, 9)
        multiple, differ = self.pick(1, 8) if self.friendly else 1, self.chance(0.7, 0.4)
        make = {
            "list": lambda: [ragged(multiple), side(), side()] if differ else [ragged(multiple), n, k],
            "packed": lambda: [ragged(multiple), n, k],
            "ragged": lambda: [m, n, ragged(multiple)],
        }[form]
        return {"op": "grouped_gemm", "layout": layout, **self.types(), "sizes": [make() for _ in range(count)]}

    def expression(self, subject, is_integer):
        names = iter(f"{subject}{number}" for number in range(99))
        functions = sorted(INTEGER_FUNCTIONS if is_integer and self.chance(0.6) else DRAWN_FUNCTIONS)
        text = "(acc * scale)" if subject == "acc" and is_integer and self.chance(0.4) else subject
        for _ in range(self.pick(1, 2, 3) if subject == "acc" else 1):
            function = self.pick(*functions) if self.chance(0.6) else self.pick("add", "sub", "mul")
            others = [next(names) if self.chance(0.75) else self.pick("2", "0.5") for _ in range(2)]
            if function == "clamp":
                others = [f"-abs({others[0]})", f"abs({others[1]})"]
            text = _written(function, [text, *others[: FUNCTIONS[function] - 1]])
        return text

    def formulas(self, problem, form):
        """Adds expressions to the problem, and returns what their names are."""
        is_integer, names = problem["dtype"] == "int8", {}
        if self.chance(0.55, 0.45):
            usual = self.chance(0.2, 0.5)
            problem["epilogue"] = (
                self.pick(*PRESETS, "relu(acc + bias)", "silu(acc + bias) + residual")
                if usual
                else self.expression("acc", is_integer)
            )
        problem |= {f"{each}_op": self.expression(each, is_integer) for each in "ab" if self.chance(0.15, 0.02)}
        for role, subject, field in ((0, "a", "a_op"), (1, "b", "b_op"), (-1, "acc", "epilogue")):
            for name in parse_expression(problem[field], subject).names if field in problem else ():
                kinds = ["number", "integer", "scalar", "single", "vector", "vector", "array", "array", "partial"]
                kind = self.pick(*kinds, *["expert"] * 3 * (form == "packed" and role == -1))
                if name in ("lo", "hi", "scale") or self.chance(0, 0.6):
                    kind = {"bias": "vector", "d": "array", "residual": "array"}.get(name, "number")
                dtype = self.pick(*DTYPES, "int32") if self.chance(0.7, 0.3) else problem["dtype"]
                names[name] = [role, kind, dtype]
        return names

    def requests(self, problem):
        """Adds `gemm` and `implementation`. The target may refuse them."""
        if self.chance(0.3, 0.1):
            problem["gemm"] = self.pick("xdl", "dl", "wmma")
        precision = {"tf32": True} if problem["dtype"] == "fp32" and self.chance(0.3, 0.5) else {}
        precision = {"fast_sums": True} if problem["dtype"] == "fp8" and self.on_gpu and self.chance(0.4) else precision
        if not self.chance(0.5, 0.15):
            problem |= {"implementation": precision} if precision else {}
            return
        listed = ConvolutionBuilder(parse_problem(problem), self.target).candidates()
        sides, groups = (16, 32, 64, 128, 256), problem.get("groups", 1)
        how = {
            "family": self.pick(*sorted({each.family for each in listed})),
            "tile": [self.pick(*sides), self.pick(*sides), self.pick(8, 16, 32, 32, 64, 64, 128)],
            "pipeline": f"v{self.random.randint(1, 5)}",
            "scheduler": self.pick("intrawave", "interwave"),
            "split_k": self.pick(1, 2, 3, 4, 7, 32),
            "merged_groups": self.pick(*[n for n in range(2, 33) if groups % n == 0] or [1]),
            "algorithm": self.pick("implicit", "explicit", "explicit"),
        }
        asked = self.random.sample(list(how), self.pick(1, 2, 3, 4))
        problem["implementation"] = precision | {name: how[name] for name in asked}

    def open_fields(self, problem):
        fields = {"batch", "input_size", "in_channels", "out_channels", "channels", "sizes"}
        fields |= {"filter_size"} if problem["op"] == "conv" else set()
        fields |= {"groups"} if "G" in problem["layout"] or problem.get("groups") == 1 else set()
        share = self.pick(0, 0, 0.5, 1)
        return [name for name in problem if name in fields and self.chance(share)]

    def trial(self):
        op = self.pick(*["conv"] * 7, *["grouped_gemm"] * 3, "column_to_image", "image_to_column")
        form = self.pick("list", "list", "packed", "packed", "ragged") if op == "grouped_gemm" else "list"
        problem, names = self.groups(form) if op == "grouped_gemm" else self.window(op), {}
        if op in ("conv", "grouped_gemm"):
            names = self.formulas(problem, form)
            self.requests(problem)
        libraries = ("torch:cuda", "cupy") if self.on_gpu else ("numpy", "numpy", "numpy", "torch:cpu")
        library, views = self.pick(*libraries), {}
        for name in ("a", "b", "out", *names, *["offsets"] * (form != "list")):
            # PyTorch has no negative strides; a broadcast `out` is refused, and broadcast ends are other ends.
            impossible = {"reversed" * ("torch" in library), "broadcast" * (name in ("out", "offsets"))}
            if self.chance(0.3, 0.02):
                views[name] = self.pick(*(view for view in VIEWS[1:] if view not in impossible))
        return Trial(
            problem,
            self.target,
            library,
            order="" if self.on_gpu else self.pick("", "reverse", "shuffle"),
            open=self.open_fields(problem),
            form=form,
            spare_rows=self.pick(0, 0, 1, 70) if form != "list" else 0,
            accumulate=op == "column_to_image" and self.chance(0.3),
            names=names,
            views=views,
            wildcard=self.chance(0.3, 0.5),
            seed=self.random.randrange(1000),
        )


def space(seed, target=None):
    """With no target, on the host with a model of any architecture."""
    random = Random(seed)
    return Space(random, target or random.choice(HOST_TARGETS), random.random() < 0.5)
