import math
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

from shardlab.schema.dtypes import DType
from shardlab.schema.source import read
from shardlab.schema.spec import Spec

EXAMPLES = sorted(p for p in Path(__file__).parents[1].glob("specs/*/*.yaml") if p.parent.name != "invalid")
LAYERS = "layers: [{op: exp}]\n"
SPELLINGS = """\
context: {mode: PYNATIVE_MODE, device_target: CUDA, mesh: {dp: 2, tp: 3}, memory_limit: 1KiB,
          machine: {link_bandwidth: {tp: 50GB}}}
dtype: BF16
inputs:
  x: {value: [[nan, 1+2j]], layout: [null, [dp, tp]]}
  n: -inf
params:
  a: {shape: [4*D], init: {uniform: [0, V]}, layout: [[]]}
  b: {shape: [], init: Ones}
  c: {shape: [0], init: D-1}
functions:
  f: {args: [x], returns: [x, 1], backward: {args: [x, y, g], layers: [{op: neg}]}}
  g: [{args: [x], types: [Number], layers: [{op: neg}], backward: f}]
layers:
  - {op: f, inputs: x, strategy: "((4, 2),)", fn: g, axis: [0, 1], dtype: null}
  - {op: g, inputs: [[x, [1]], nan], strategy: "(('dp', None), [(dp, tp)], ())"}
outputs: x
expect:
  outputs: {x: 1, y: [[inf]], z: {shape: [2], rtol: 0}}
  collectives: {Forward: {AllReduce: 2}}
"""


@pytest.fixture(scope="module")
def json_schema():
    return Spec.model_json_schema()


def test_defaults(load):
    spec = load(LAYERS)
    context = spec.context
    assert (spec.name, spec.dtype, spec.outputs, spec.grad.wrt) == ("net", DType.FLOAT32, None, None)
    assert (context.mode, context.parallel_mode, context.device_num) == ("graph", "stand_alone", 1)


def test_spellings_are_normalised(load):
    spec = load(SPELLINGS)
    context, (first, second), expect = spec.context, spec.layers, spec.expect
    assert (context.mode, context.device_target, context.memory_limit) == ("pynative", "gpu", 1024)
    assert (context.device_num, context.parallel_mode) == (6, "semi_auto_parallel")
    assert context.machine.link_bandwidth == {"tp": 5e10}
    x = spec.inputs["x"]
    assert (repr(x.value), x.value_shape, x.layout) == ("[[nan, (1+2j)]]", (1, 2), (1, ("dp", "tp")))
    assert spec.inputs["n"] == -math.inf
    a, b, c = spec.params.values()
    assert (a.shape, a.init.uniform, a.layout, b.init, c.init) == (("4*D",), (0, "V"), (1,), "ones", "D-1")
    (f,), (g,) = spec.functions.values()
    assert (f.returns, f.backward.args, g.types, g.backward) == (("x", 1), ("x", "y", "g"), ("number",), "f")
    assert (first.inputs, first.strategy) == (("x",), ((4, 2),))
    assert first.attributes == {"fn": "g", "axis": [0, 1], "dtype": None}
    assert second.inputs == (("x", (1,)), "nan")
    assert second.strategy == ((("dp",), 1), (("dp", "tp"),), ())
    assert spec.outputs == ("x",)
    assert [expected.value for expected in expect.outputs.values()] == [1, [[math.inf]], None]
    assert expect.collectives == {"forward": {"all_reduce": 2}}


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_every_combination_of_an_example_loads(path, json_schema):
    source = read(path)
    assert {source.spec_of(combination).path for combination in source.combinations()} == {path}
    jsonschema.Draft202012Validator(json_schema).validate(YAML(typ="safe").load(path))


def test_the_json_schema_takes_every_spelling_and_refuses_faults(json_schema):
    jsonschema.Draft202012Validator.check_schema(json_schema)
    validator, yaml = jsonschema.Draft202012Validator(json_schema), YAML(typ="safe")
    validator.validate(yaml.load(SPELLINGS))
    for fault in (
        "dtype: flaot32",
        "context: {mod: graph}",
        "inputs: {x: {shape: 3}}",
        "context: {seed: -1}",
    ):
        assert not validator.is_valid(yaml.load(LAYERS + fault)), fault


def test_the_json_schema_describes_every_field(json_schema):
    for model in (json_schema, *json_schema["$defs"].values()):
        assert [name for name, field in model["properties"].items() if not field.get("description")] == []


# A caret stands before the place that the error must point to.
FAULTS = [
    ("^contxt: {}", "did you mean 'context'"),
    ("version: ^2", "version 1"),
    ("dtype: ^flaot16", "did you mean 'float16'"),
    ("context: {mode: ^grahp}", "did you mean 'graph'"),
    ("context: {^device_num:8}", "space after the colon"),
    ("context: {device_num: ^true}", "whole number, not true"),
    ("context: {device_num: ^0}", "at least 1"),
    ("context: {device_num: ^65537}", "65,536"),
    ("context: {mesh: ^{a: 256, b: 257}}", "65,536"),
    ("context: {mesh: {a: 2}, device_num: ^4}", "the mesh has 2"),
    ("context: {device_num: 2, global_rank: ^2}", "from 0 to 1"),
    ("context: {mesh: {tp: 2}, machine: {link_bandwidth: {^tpp: 1}}}", "did you mean 'tp'"),
    ("context: {machine: {flops: ^0}}", "above 0"),
    ("context: {gradient_fp32_sync: ^yes}", "true or false"),
    ("context: {memory_limit: ^lots}", "64KiB"),
    ("dims: {D: ^4/2}", "`//`"),
    ("dims: {^2x: 1}", "cannot name a dim"),
    ("inputs: {x: ^[2, 3]}", "{shape: [2, 3]}"),
    ("inputs: {x: ^{dtype: int8}}", "no shape"),
    ("inputs: {x: {^shap: [2]}}", "did you mean 'shape'"),
    ("inputs: {x: {shape: [2, ^-1]}}", "negative"),
    ("inputs: {x: {shape: [^2.5]}}", "whole number"),
    ("inputs: {x: {shape: ^[" + "1, " * 17 + "]}}", "rank 16"),
    ("inputs: {x: {value: ^" + "[" * 17 + "]" * 17 + "}}", "rank 16"),
    ("inputs: {x: {value: [[1, 2], ^[3]]}}", "alike"),
    ("inputs: {x: {value: [1, ^two]}}", "expected a number"),
    ("inputs: {x: {init: 1, ^value: 1}}", "cannot both"),
    ("inputs: {x: {shape: [], init: {^unifrom: [0, 1]}}}", "did you mean 'uniform'"),
    ("inputs: {x: {shape: [], init: ^uniform}}", "[low, high]"),
    ("inputs: {x: {shape: [], init: {uniform: ^[2, 1]}}}", "above high"),
    ("inputs: {x: {shape: [], init: {uniform: [0, ^inf]}}}", "finite"),
    ("inputs: {x: {shape: [], init: {normal: [0, ^-1]}}}", "negative"),
    ("{inputs: {x: 1}, params: {^x: {shape: []}}, layers: [{op: exp}]}", "both an input and a param"),
    ("pins: {a: {layout: ^[dp, 2]}}", "do not mix"),
    ("pins: {a: {strategy: ^[[dp], [2]]}}", "do not mix"),
    ("pins: {a: {strategy: [^4, 2]}}", "expected a layout"),
    ("pins: {a: {strategy: [[^0]]}}", "number of cuts"),
    ("pins: {a: {strategy: ((4, ^2),)}}", "put quotes around"),
    ("layers: [{op: exp, strategy: ^((4, 2),)}]", "put quotes around"),
    ("pins: {a: {strategy: ^'((4 2),)'}}", "nested tuples"),
    ("layers: ^[]", "is empty"),
    ("layers: [^exp]", "{op: exp}"),
    ("layers: [^{opp: exp}]", "'op' for 'opp'"),
    ("layers: [{op: exp, inputs: [x, [^{a: 1}]]}]", "not a mapping"),
    ("functions: {f: {args: [x], layers: [{op: ^1}]}}", "expected a name"),
    ("functions: {f: [{args: [x, ^x], returns: x}]}", "another argument"),
    ("functions: {f: {args: [x], types: ^[], returns: x}}", "one type for each"),
    ("functions: {f: ^{args: [x]}}", "no result"),
    ("functions: {f: {args: [], returns: 1, backward: {^arg: []}}}", "did you mean 'args'"),
    ("expect: {outputs: {out: [1, ^x]}}", "expected a number"),
    ("expect: {collectives: {forward: {^all_reduse: 1}}}", "did you mean 'all_reduce'"),
    ("cases: {a: ^[1]}", "must be a mapping"),
    ("matrix: {dtype: ^float32}", "must be a list"),
]


@pytest.mark.parametrize(("marked", "words"), FAULTS, ids=[marked[:60] for marked, _ in FAULTS])
def test_errors_point_at_the_fault(refusal, marked, words):
    line = marked.replace("^", "")
    has_layers = "layers" in line and not line.startswith("functions")
    error = refusal(f"# a comment\r\n{line}\r\n{'' if has_layers else LAYERS}")
    assert (error.place.line, error.place.column, error.place.text) == (2, marked.index("^") + 1, line)
    assert words in f"{error.message} {error.hint}"


def test_locate(load):
    spec = load(SPELLINGS)

    def text_at(*path, key=False):
        place = spec.locate(path, key)
        return place.text[place.column - 1 :]

    assert text_at("layers", 1, "inputs", 1).startswith("nan]")
    assert text_at("layers", 0, "axis", key=True).startswith("axis:")
    assert text_at("layers", 0, "inputs", 0).startswith("x, strategy")
    assert text_at("layers", 0, "absent", 3).startswith("{op: f")
    assert text_at("functions", "f", 0, "returns", 1).startswith("1]")
    assert text_at("functions", "g", 0, "layers", 0).startswith("{op: neg}")
    assert str(spec.error(("dtype",), "no")).startswith(f"{spec.path}:3:8: no")
