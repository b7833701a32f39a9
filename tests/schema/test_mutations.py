"""Whatever is done to a spec, the loader gives a spec or a located refusal."""

import json
import random
from pathlib import Path

from ruamel.yaml import YAML

from shardlab.schema.errors import ShardlabError
from shardlab.schema.source import Override, Source

TEXT = """\
context: {mesh: {dp: 2}, memory_limit: 1GB, global_rank: 1, machine: {flops: 1, link_bandwidth: {dp: 1e9}}}
dims: {D: 4, E: 2*D}
inputs:
  x: &x {shape: [D, 2], init: {uniform: [0, D]}, layout: [dp, null]}  # a comment
  y: {<<: *x, dtype: bf16}
  n: 2
params: {w: {value: [[1, nan]]}, v: {file: v.npy, key: k, reshape: true}}
functions:
  f:
    args: [a]
    types: [tensor]
    params: {p: {shape: [1], init: {normal: [0, 1]}}}
    layers: [{op: neg}]
    backward: {args: [a, b, g], returns: g}
layers:
  - name: h
    op: f
    inputs: [x, [1]]
    strategy: "((2, 1),)"
  - {op: f, repeat: 2, dims: {D: 1}, recompute: true}
outputs: {out: [h, 1]}
pins: {h: {layout: [[dp]]}}
grad: {of: out, no_grad: [y], cotangent: {out: y}}
expect: {outputs: {h: 1}, grads: {x: {file: g.npz, rtol: 0}}, collectives: {forward: {permute: 1}}}
cases: {a: {layers.h.op: exp}}
matrix: {dims.D: [1]}
"""
PIECES = [
    *"[]{}:,-&*!|>'\"#%@`?\\\t\n \0é0.",
    "",
    "",
    "\n---\n",
    "*x",
    "<<: ",
    "!!int ",
    "? ",
    "1e999",
    "\x85",
]
VALUES = [
    None,
    True,
    -1,
    0,
    2.5,
    10**30,
    1e300,
    float("nan"),
    "",
    "x",
    "(",
    "1j",
    [],
    [[]],
    [None],
    {},
    {"": 1},
]


def outcome(text, flags=()):
    try:
        source = Source(text, Path("net.yaml"))
        for combination in source.combinations(flags):
            source.spec_of(combination)
        source.rewritten(flags, None, {"seed": 1}, {}, strip_pins=True, folder=Path("plans"))
    except ShardlabError as error:
        assert error.place, error
        assert "Input should" not in error.message, "pydantic's own words"
        assert str(error).startswith("net.yaml:")
        return "refused"
    return "read"


def places_in(value):
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield (key,)
        yield from ((key, *rest) for rest in places_in(value[key]))


def test_mutated_text():
    rng = random.Random(0)
    assert outcome(TEXT) == "read"
    outcomes = set()
    for _ in range(250):
        start = rng.randrange(len(TEXT))
        outcomes.add(outcome(TEXT[:start] + rng.choice(PIECES) + TEXT[start + rng.randrange(4) :]))
    assert outcomes == {"read", "refused"}


def test_each_value_replaced_by_one_of_another_kind():
    rng = random.Random(0)
    values = YAML(typ="safe").load(TEXT)
    text = json.dumps(values)
    outcomes = {
        outcome(text, [Override(".".join(map(str, path)), value, "a test")])
        for path in places_in(values)
        for value in rng.sample(VALUES, 2)
    }
    assert outcomes == {"read", "refused"}
