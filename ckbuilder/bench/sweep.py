"""Seeded random problems of ordinary kinds, for finding shapes that land on a slow kernel."""

import random
from collections.abc import Callable
from math import prod
from typing import Any

from ckbuilder.problem import Direction, Entry, ProblemDescriptor

Pick = Callable[..., Any]

_WIDTHS = (16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512, 768, 1024)
_ODD_WIDTHS = (1, 3, 5, 7, 13, 17, 19, 21, 27, 33, 35, 51, 58, 67, 85, 91, 100, 116, 129, 150, 255, 258, 513)
_IMAGES = ((7, 7), (13, 13), (14, 14), (17, 17), (20, 20), (28, 28), (32, 32), (35, 35), (38, 50), (56, 56), (64, 64))
_LARGE_IMAGES = ((65, 65), (75, 100), (80, 80), (112, 112), (128, 128), (135, 240), (224, 224), (256, 256))
_BATCHES = (256, 128, 64, 32, 24, 16, 8, 4, 3, 2, 1)


def _dense(pick: Pick) -> dict[str, Any]:
    return {
        "in_channels": pick(*_WIDTHS),
        "out_channels": pick(*_WIDTHS),
        "input_size": pick(*_IMAGES, *_LARGE_IMAGES),
        "filter_size": pick((1, 1), (1, 1), (3, 3), (3, 3), (3, 3), (5, 5), (2, 2), (4, 4), (1, 7), (3, 1)),
        "stride": pick(1, 1, 1, 2),
    }


def _grouped(pick: Pick, widths: tuple[int, ...], counts: tuple[int, ...]) -> dict[str, Any]:
    width, groups = pick(*widths), pick(*counts)
    return {"groups": groups, "in_channels": groups * width, "out_channels": groups * width * pick(1, 1, 1, 2)}


# What each kind changes in a dense layer.
_KINDS: dict[str, Callable[[Pick], dict[str, Any]]] = {
    "dense": lambda pick: {},
    "odd": lambda pick: {"in_channels": pick(*_ODD_WIDTHS), "out_channels": pick(*_ODD_WIDTHS, *_WIDTHS)},
    "grouped": lambda pick: _grouped(pick, (2, 4, 8, 12, 16, 24, 32, 48, 64), (2, 3, 4, 8, 16, 32)),
    "depthwise": lambda pick: (
        _grouped(pick, (1,), (*_WIDTHS, 58, 116, 144)) | {"filter_size": (pick(3, 3, 5, 7, 9, 13),) * 2}
    ),
    "dilated": lambda pick: {"filter_size": (3, 3), "dilation": pick(2, 3, 4, 6, 12), "stride": 1},
    "large_filter": lambda pick: {
        "in_channels": pick(1, 3, 16, 32, 64, 128),
        "out_channels": pick(3, 16, 32, 64, 128),
        "filter_size": pick((7, 7), (9, 9), (11, 11), (15, 15), (1, 21), (11, 41)),
    },
    "one_pixel": lambda pick: {"input_size": (1, 1), "filter_size": pick((1, 1), (1, 1), (3, 3)), "stride": 1},
    "signal": lambda pick: {
        **pick(*[{"in_channels": width} for width in (1, 32, 80, 256)], _grouped(pick, (1, 16), (16, 64))),
        "input_size": (pick(1000, 3000, 8192, 16000, 44100, 160000),),
        "filter_size": (pick(1, 3, 4, 7, 10, 15, 31),),
        **pick({"stride": 1}, {"stride": pick(2, 4, 5)}, {"stride": 1, "dilation": pick(2, 9, 64)}),
    },
    "volume": lambda pick: {
        "in_channels": pick(1, 3, 4, *_WIDTHS[:10]),
        "out_channels": pick(*_WIDTHS[:10]),
        "input_size": pick((4, 14, 14), (8, 28, 28), (16, 16, 16), (16, 56, 56), (32, 32, 32), (20, 45, 37), (64,) * 3),
        "filter_size": pick((3, 3, 3), (3, 3, 3), (1, 3, 3), (3, 1, 1), (1, 1, 1), (5, 5, 5)),
    },
}


def _cautious_microseconds(layer: dict[str, Any], dtype: str) -> float:
    """One image's time on a data-centre GPU, at rates that a vendor's library seldom falls below."""
    c, k, groups = layer["in_channels"], layer["out_channels"], layer["groups"]
    pixels = prod(layer["input_size"])
    places = max(pixels / layer["stride"] ** len(layer["input_size"]), 1)
    padded = groups * prod(max(total // groups, 4 if c == groups > 1 else 32) for total in (c, k))
    flop = 2 * pixels / layer["stride"] * padded * prod(layer["filter_size"])
    return float(flop / (20e6 if dtype == "fp32" else 100e6) + (pixels * c + places * k) / 1e5)


def _entry(seed: int, index: int) -> Entry:
    generator = random.Random(f"{seed}/{index}")

    def pick(*choices: Any) -> Any:
        return choices[int(generator.random() * len(choices))]  # Only `random()` is the same in every Python.

    kind = list(_KINDS)[index % len(_KINDS)]
    dtype, budget = pick("bf16", "bf16", "fp16", "fp32"), pick(100, 300, 1000)
    batch = None
    while batch is None:
        layer: dict[str, Any] = {"groups": 1, "dilation": 1} | _dense(pick) | _KINDS[kind](pick)
        batch = next((size for size in _BATCHES if size * _cautious_microseconds(layer, dtype) <= budget), None)
    image = "DHW"[-len(layer["input_size"]) :]
    layer |= {"batch": batch, "dtype": dtype, "layout": pick(f"N{image}C", f"NC{image}"), "direction": pick(*Direction)}
    layer["padding"] = [taps // 2 * layer["dilation"] for taps in layer["filter_size"]]
    sizes = {field: "x".join(map(str, layer[field])) for field in ("input_size", "filter_size")}
    name = "{} {} n{batch} c{in_channels} k{out_channels} g{groups} {input_size} f{filter_size} s{stride} d{dilation}"
    return Entry(ProblemDescriptor(**layer), name.format(index, kind, **layer | sizes))


def sweep(count: int, seed: int = 0) -> list[Entry]:
    """A longer sweep starts with the shorter one."""
    return [_entry(seed, index) for index in range(count)]
