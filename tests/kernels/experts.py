"""Problems of expert layers: a fixed set that reaches each part, and random trials."""

from dataclasses import replace
from random import Random

import ml_dtypes
import numpy as np

from ckbuilder.problem.gates import GATES
from kernels.guarded import VIEWS
from kernels.trial import Trial

STEPS = ("sort", "sum", "quantize", "gate_gradient")


def step(name, **changes):
    """Sizes that the step does not have are dropped."""
    fields = {"op": "expert_step", "step": name, "dtype": "bf16", "tokens": 70, "top_k": 4, "width": 136}
    fields |= {"sort": {"experts": 6}, "gate_gradient": {"gate": "swiglu"}}.get(name, {}) | changes
    return {key: value for key, value in fields.items() if key != {"sort": "width", "quantize": "top_k"}.get(name)}


def product(layout, sizes, dtype="bf16", **fields):
    return {"op": "grouped_gemm", "layout": layout, "dtype": dtype, "sizes": sizes, **fields}


def along_m(n, k, rows=(70, 0, 3)):
    return [[m, n, k] for m in rows]


def along_k(m, n, rows=(150, 0, 3)):
    return [[m, n, k] for k in rows]


PRODUCTS = {
    "up": product("RCR", along_m(96, 136), gather="a", gate="swiglu", keep_ungated=True),
    "gpt-oss": product(
        "RRR", along_m(80, 72), gather="a", gate="clamped_swiglu", gate_layout="interleaved", epilogue="6 * acc + bias"
    ),
    "fp8 up": product("RCR", along_m(288, 400), "fp8", gather="a", gate="geglu", block_scales=True),
    "fp8 down": product("RCR", along_m(144, 272), "fp8", block_scales=True),
    "up's weights": product("CRR", along_k(48, 72), gather="b"),
    "down's weights": product("CRR", along_k(72, 48), gather="a"),
}
PROBLEMS = PRODUCTS | {name: step(name) for name in STEPS}


def form_of(problem):
    return "packed" if len({k for _, _, k in problem["sizes"]}) == 1 and problem.get("gather") != "b" else "ragged"


def trial_of(problem, target="host", **options):
    return Trial(problem, target, form=form_of(problem) if "sizes" in problem else "list", **options)


def with_ocp_weights(case):
    """Every finite code is there, and so are the -0 that is a NaN in FNUZ and the values above FNUZ's 240."""
    a, b = case.operands
    codes = np.random.default_rng(0).choice([each for each in range(256) if each % 128 != 127], b.shape)
    return replace(case, operands=(a, codes.astype(np.uint8).view(ml_dtypes.float8_e4m3fn)))


def _random_gate(random):
    gate = random.choice([*GATES, "tanh(gate / 3) * max(up, -0.5) - gate / (2 + up * up) + 1"])
    return {"gate": gate, "gate_layout": random.choice(["halves", "interleaved"])}


def _random_step(random):
    sizes = {"tokens": random.choice([0, 1, 7, 90, 333]), "top_k": random.choice([1, 2, 3, 8, 11])}
    sizes |= {"width": random.choice([1, 6, 8, 100, 128, 264, 700]), "dtype": random.choice(["bf16", "fp16", "fp32"])}
    name = random.choice(STEPS)
    own = {"sort": {"experts": random.choice([1, 5, 64, 255, 256, 600])}, "gate_gradient": _random_gate(random)}
    return step(name, **sizes, **own.get(name, {}))


def _random_product(random):
    rows = [random.choice([0, 1, 17, 64, 150]) for _ in range(random.randint(1, 4))]
    first, second = (random.choice([2, 6, 16, 40, 128, 208, 288]) for _ in range(2))
    layout, dtype = "".join(random.choices("RC", k=3)), random.choice(["bf16", "fp16", "fp32", "fp8", "fp8"])
    if random.random() < 0.25:
        return product(layout, along_k(first, second, [*rows, 5, 33]), dtype, gather=random.choice("ab"))
    fields = {"block_scales": dtype == "fp8" and random.random() < 0.8}
    if random.random() < 0.7:
        fields |= _random_gate(random) | {"keep_ungated": random.random() < 0.5}
    if random.random() < 0.7 or not any(fields.values()):
        fields["gather"] = "a"
    if random.random() < 0.4:
        fields["epilogue"] = "3 * acc + bias"
    if not fields["block_scales"] and random.random() < 0.15:
        fields["a_op"] = "relu(a) + 1"
    return product(layout, along_m(first, second, [*rows, 3, 9]), dtype, **fields)


def random_trial(seed, target, library="numpy"):
    random = Random(seed)
    problem = _random_step(random) if random.random() < 0.3 else _random_product(random)
    options = {"library": library, "seed": seed, "wildcard": True, "order": random.choice(["", "reverse", "shuffle"])}
    # A broadcast or reversed index would repeat rows, and PyTorch has no negative strides.
    views = [each for each in VIEWS if each != "broadcast" and (each != "reversed" or library == "numpy")]
    arrays = ("a", "b", "c", "d", "out", "rows", "a_scale", "b_scale", "offsets")
    options["views"] = {name: random.choice(views) for name in arrays if random.random() < 0.2}
    options["open"] = random.choice([[], ["sizes", "tokens", "top_k", "width"]])
    if "sizes" in problem and form_of(problem) == "packed":
        options["spare_rows"] = random.choice([0, 0, 5])
        if "epilogue" in problem:
            options["names"] = {"bias": [-1, random.choice(["vector", "expert", "array"]), "bf16"]}
    return trial_of(problem, target, **options)


def hopper_trial(seed, target, library="numpy"):
    """A product with sizes that Hopper's kernel takes."""
    random = Random(seed)
    rows = [random.choice([0, 1, 17, 64, 150, 300]) for _ in range(random.randint(1, 3))] + [70, 9]
    n, k = random.choice([128, 256, 384, 144, 400]), random.choice([16, 128, 208, 400, 1040])
    options = {"library": library, "seed": seed, "wildcard": True, "order": random.choice(["", "reverse", "shuffle"])}
    if random.random() < 0.2:
        sizes = along_k(random.choice([136, 256]), max(n, 136), [*rows, 430])
        return trial_of(product("CRR", sizes, gather=random.choice("ab")), target, **options)
    fields = _random_gate(random) | {"keep_ungated": random.random() < 0.5} if random.random() < 0.7 else {}
    layout, dtype = random.choice(["RCR", "RRR"]), random.choice(["bf16", "fp16"])
    if random.random() < 0.35:
        layout, dtype = "RCR", "fp8"
        n = n if fields.get("gate_layout") != "halves" else -(-n // 128) * 128
        fields |= {"block_scales": True, "implementation": {"fast_sums": True}}
    if random.random() < 0.7 or not fields:
        fields["gather"] = "a"
    if random.random() < 0.4:
        fields["epilogue"], options["names"] = "3 * acc + bias", {"bias": [-1, "vector", "bf16"]}
    options["views"] = {name: "padded" for name in ("a", "b", "out", "a_scale") if random.random() < 0.3}
    return trial_of(
        product(layout, along_m(n, k, rows), dtype, **fields), target, spare_rows=random.choice([0, 5]), **options
    )
