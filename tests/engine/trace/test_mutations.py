"""Whatever is done to a spec, it is planned or cleanly refused."""

import copy
import json
import random
from contextlib import suppress
from pathlib import Path

import pytest
from operator_calls import Calls, operands_of
from ruamel.yaml import YAML
from specs import spec_from

from shardlab.engine import ShardlabError, plan
from shardlab.engine.ops import OPERATORS
from shardlab.schema.dtypes import DType

FILES = sorted((Path(__file__).parents[2] / "specs").glob("*/*.yaml"))
ODD_VALUES = [
    0,
    1,
    -1,
    2,
    3,
    17,
    2**31,
    2**63,
    -(2**63),
    0.5,
    1e300,
    True,
    None,
    "",
    "x.0",
    "nan",
    "1j",
    "1//0",
]
ODD_VALUES += [[], [0], [1], [-1], [[]], [[], []], [2, 0], [1, 1], {}, *(dtype.value for dtype in DType)]
KEYS = [
    "op",
    "fn",
    "inputs",
    "repeat",
    "recompute",
    "dims",
    "layout",
    "strategy",
    "dtype",
    "init",
    "value",
    "shape",
]
KEYS += ["returns", "backward", "name", *sorted({x.name for op in OPERATORS.values() for x in op.attributes})]


def originals():
    for path in FILES:
        if path.parent.name != "invalid" and "auto" not in path.name:
            written = YAML(typ="safe").load(path)
            yield {key: value for key, value in written.items() if key not in ("cases", "matrix", "expect")}
    for operator in OPERATORS.values():
        for sample in operator.samples * (operator.family != "unary"):
            operands = operands_of(sample, DType.FLOAT32)
            yield Calls().add("y", operator.name, operands, **sample.attributes).spec()


def places(tree):
    """Each container with each of its keys."""
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(tree[key])


def mutate(written, chance):
    found = list(places(written))
    (holder, key), (other, other_key) = chance.choices(found, k=2)
    value = copy.deepcopy(chance.choice([chance.choice(ODD_VALUES), other[other_key]]))
    if key in ("op", "fn"):
        holder[key] = chance.choice([*OPERATORS, "partial", "hyper_map", *written.get("functions", {})])
    elif (roll := chance.random()) < 0.15:
        del holder[key]
    elif roll < 0.3 and isinstance(holder, dict):
        holder[chance.choice(KEYS)] = value
    elif roll < 0.3:
        holder.insert(key, value)
    else:
        holder[key] = value


@pytest.mark.parametrize("seed", range(2))
def test_mutated_specs_raise_nothing_but_shardlab_errors(seed):
    chance, planned = random.Random(seed), 0
    for original in originals():
        for _ in range(2):
            written = json.loads(json.dumps(original))
            mutate(written, chance)
            with suppress(ShardlabError):
                planned += plan(spec_from(written)).peak_bytes >= 0
    assert planned > 10
