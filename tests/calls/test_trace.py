"""A traced function either refuses other sizes, or returns just what running the code on them gives."""

import math
import operator
from random import Random

import pytest

from ckbuilder.index.dynamic import Dynamic, Packed, concrete, gcd, maximum, minimum, traced
from ckbuilder.index.trace import Trace, compile_replay, load_replay

ARITHMETIC = [operator.add, operator.sub, operator.mul, minimum, maximum, gcd]
ARITHMETIC += [lambda a, b: a // (b or 3), lambda a, b: a % (b or 3), lambda a, b: a.bit_length(), lambda a, b: -a]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
BRANCHES = [min, max, lambda a, b: abs(a), *(lambda a, b, f=f: a + 1 if f(a, b) else b * 2 for f in COMPARISONS)]
ESCAPES = [
    lambda a, b: int(a),
    lambda a, b: round(a / 3),
    lambda a, b: int(a * 0.5),
    lambda a, b: int(a < 7.5),
    lambda a, b: len(f"{a}"),
    lambda a, b: {a: 1}.get(4, 0),
    lambda a, b: math.gcd(a, 12),
    lambda a, b: [5, 6, 7][a % 3],
]


def trace_of(function, sizes):
    trace = Trace()
    output = function(*(Dynamic(size, "size", trace.size()) for size in sizes))
    return load_replay(compile_replay(trace.source(traced(output))))


def random_program(seed):
    def program(*sizes):
        random, values = Random(seed), list(sizes)
        for _ in range(8):
            function = random.choice(random.choices([ARITHMETIC, BRANCHES, ESCAPES], [12, 5, 1])[0])
            a, b = random.choice(values), random.choice([random.choice(values), random.randint(-9, 9)])
            values.append(function(*random.sample([a, b], 2)))
        return tuple(values[-4:])

    return program


def test_random_programs_replay_exactly():
    accepted = refused = 0
    for seed in range(400):
        random, program = Random(seed), random_program(seed)
        first = [random.randint(-20, 40) for _ in range(3)]
        replay = trace_of(program, first)
        assert replay(*first) == program(*first)
        for _ in range(40):
            sizes = [size + random.choice([0, 0, 1, -1, random.randint(-30, 30)]) for size in first]
            if (replayed := replay(*sizes)) is None:
                refused += 1
            else:
                accepted += sizes != first
                assert replayed == program(*sizes), (seed, first, sizes)
    assert min(accepted, refused) > 3000


@pytest.mark.parametrize(
    ("function", "accepted"),
    [
        (lambda n: (n * 3 + 1, (n + 7) // 8, minimum(n, 10)), range(40)),
        (lambda n: (int(3 * n + 1 < 50),), range(17)),
        (lambda n: (int(50 - 3 * n >= 2), int(n > 4)), range(5, 17)),
        (lambda n: (int(n % 4 == 0),), range(0, 40, 4)),
        (lambda n: (int(gcd(8, 64 * n + 16)),), range(40)),
        (lambda n: (int(n),), [12]),
    ],
)
def test_guards_are_no_narrower_than_the_branches(function, accepted):
    replay = trace_of(function, [12])
    assert [size for size in range(40) if replay(size)] == list(accepted)


def test_parameters_are_packed_anew():
    def parameters(n):
        return (Packed("<iQ4x", (n - 5, n << 33)), None)

    assert trace_of(parameters, [12])(3) == concrete(parameters(3))
