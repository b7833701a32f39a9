import random

import pytest

from shardlab.schema.errors import ShardlabError
from shardlab.schema.sizes import evaluate

DIMS = {"D": 64, "H": 5, "zero": 0, "größe": 3}


def random_expression(rng, depth):
    if depth == 0:
        return rng.choice([*DIMS, "1", "7", "1_000"])
    left, right = (random_expression(rng, rng.randrange(depth)) for _ in range(2))
    symbol = rng.choice(["+", "-", "*", "//", "%"])
    return rng.choice(["{}{}{}", "{} {} {}", "({}{}{})", "-{}{}-{}"]).format(left, symbol, right)


def test_expressions_agree_with_python():
    rng = random.Random(0)
    for _ in range(1000):
        text = random_expression(rng, 3)
        try:
            expected = eval(text, dict(DIMS))
        except ZeroDivisionError:
            with pytest.raises(ShardlabError, match="division by zero"):
                evaluate(text, DIMS)
        else:
            assert evaluate(text, DIMS) == expected, text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("D/H", "divide with `//`"),
        ("4*DD", "did you mean 'D'"),
        ("D**2", r"unexpected '\*\*'"),
        ("4D", "unexpected '4D'"),
        ("1.5*D", "unexpected '1.5'"),
        ("(D", "incomplete"),
        ("", "incomplete"),
        ("__import__('os')", r"unexpected '\('"),
        ("(" * 5000 + "1" + ")" * 5000, "too deep"),
        ("-" * 5000 + "1", "too deep"),
        ("9" * 5000, "too large"),
        ("*".join(["D"] * 5000), "too large"),
    ],
    ids=lambda text: text[:20],
)
def test_refusals(text, words):
    with pytest.raises(ShardlabError, match=words):
        evaluate(text, DIMS)


def test_a_long_sum_is_not_deep():
    assert evaluate("+".join(["H"] * 20_000), DIMS) == 100_000


def test_mutated_expressions_give_an_integer_or_a_refusal():
    rng = random.Random(1)
    outcomes = set()
    for _ in range(5000):
        text = list(random_expression(rng, 3))
        text[rng.randrange(len(text))] = rng.choice([*"()+-*/%._ 0xD²٣\0\n'", ""])
        try:
            outcomes.add(type(evaluate("".join(text), DIMS)))
        except ShardlabError:
            outcomes.add(ShardlabError)
    assert outcomes == {int, ShardlabError}
