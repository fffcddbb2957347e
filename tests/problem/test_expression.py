import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckbuilder.errors import ArgumentError
from ckbuilder.problem.expression import FUNCTIONS, Call, Name, Number, parse_expression


def tree(text):
    return parse_expression(text, "acc").tree


def test_tree_and_names():
    expression = parse_expression("relu(y * acc + -2) / x ** y", "acc")
    inner = Call("add", (Call("mul", (Name("y"), Name("acc"))), Number(-2)))
    assert expression.tree == Call("div", (Call("relu", (inner,)), Call("pow", (Name("x"), Name("y")))))
    assert expression.names == ("y", "x")


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("BiasClamp", "clamp(acc + bias, lo, hi)"),
        (" pass_through\n", "acc"),
        ("Swish(acc)", "silu(acc)"),
        ("relu6(acc)", "clamp(acc, 0, 6)"),
        ("maximum(acc, 1, x)", "max(max(acc, 1), x)"),
        ("leaky_relu(acc)", "leaky_relu(acc, 0.01)"),
        ("acc\n  + 4294967296", "+acc + 4294967296.0"),
    ],
)
def test_rewrites(written, meant):
    assert tree(written) == tree(meant)


def test_an_integer_literal_is_not_the_float_of_its_value():
    assert tree("acc * 2") != tree("acc * 2.0")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("relu", r"such as 'relu\(acc\)'"),
        ("rellu(acc)", "did you mean 'relu'"),
        ("clamp(acc, 1)", "takes 3 arguments"),
        ("clamp(acc, min=0)", "positional"),
        ("acc + out", "reserved"),
        ("acc.real", "Attribute"),
        ("acc // 2", "FloorDiv"),
        ("acc + True", "Constant"),
        ("acc * 1e39", "fp32's range"),
        ("acc +", "cannot read"),
        ("", "cannot read"),
        ("acc; }", "';'"),
        ("acc" + " " * 5000, "4096 characters"),
        ("-" * 4000 + "acc", "nested"),
        ("acc" + "+1" * 2000, "nested"),
        ("min(acc" + ",1" * 2000 + ")", "nested"),
        ("(" * 1000 + "acc" + ")" * 1000, "nested"),
        ("acc" + "".join(f"+x{i}" for i in range(33)), "32 names"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals(text, message):
    with pytest.raises(ArgumentError, match=message):
        tree(text)


def holds_only_known_things(node):
    if isinstance(node, Call):
        return len(node.arguments) == FUNCTIONS[node.function] and all(map(holds_only_known_things, node.arguments))
    return node.name.isidentifier() if isinstance(node, Name) else type(node.value) in (int, float)


WORDS = [
    "acc",
    "x",
    "é",
    "1",
    "2.5",
    "1j",
    "min(",
    "relu(",
    "(",
    ")",
    ",",
    "+",
    "-",
    "*",
    "/",
    " ",
    ".",
    " if ",
    "not ",
]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=2), max_size=6).map("".join), st.sampled_from(["", "acc+"]))
def test_any_text_gives_a_known_tree_or_our_error(text, start):
    try:
        assert holds_only_known_things(tree(start + text))
    except ArgumentError as error:
        assert str(error).isprintable()
