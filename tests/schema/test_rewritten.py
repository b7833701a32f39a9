import json
from pathlib import Path

import pytest

from shardlab.schema.source import Source, parse_override, read

EXAMPLES = sorted(p for p in Path(__file__).parents[1].glob("specs/*/*.yaml") if p.parent.name != "invalid")
BEFORE = """\
# A header.
context:
  device_num: 4   # one host
  parallel_mode: auto_parallel

inputs:
  x: &tensor {shape: [8],   layout: [2]}  # data
  y: *tensor
  z: {file: data/z.npy}
layers:
  # The only layer.
  - name: out
    op: add
    strategy: [[2], [2]]  # by hand
    inputs: [x, y]
cases:
  big: {inputs.x.shape: [16]}
matrix: {dtype: [fp16]}
# A footer.
"""
AFTER = """\
# A header.
context:
  device_num: 4   # one host
  parallel_mode: semi_auto_parallel
  mesh: {dp: 4}

inputs:
  x: &tensor {shape: [16]}  # data
  y: {shape: [8]}
  z: {file: ../data/z.npy}
layers:
  # The only layer.
  - name: out
    op: mul
      # by hand
    inputs: [x, y]
pins:
  out: {strategy: [[dp], [null]]}
  "*.fc": {layout: [1]}
# A footer.
"""


def test_only_what_changes_is_touched(source, tmp_path):
    context = {"parallel_mode": "semi_auto_parallel", "mesh": {"dp": 4}, "memory_limit": None}
    pins = {"out": {"strategy": (("dp",), (None,))}, "*.fc": {"layout": [1]}}
    flags = [parse_override("layers.out.op=mul")]
    assert source(BEFORE).rewritten(flags, "big", context, pins, True, tmp_path / "plans") == AFTER


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_a_rewritten_example_is_the_same_spec(path):
    source = read(path)
    for case in (None, *source.cases[:3]):
        found = Source(source.rewritten([], case, {"seed": 3}, {"a": {"layout": [1]}}), path).resolve()
        flags = ["context.seed=3", "pins={a: {layout: [1]}}", "cases={}", "matrix={}"]
        assert repr(found) == repr(source.resolve([parse_override(flag) for flag in flags], case))


def test_an_alias_outlives_the_case_that_held_its_anchor(source):
    text = "cases: {a: {inputs.x: &t {value: .nan}}}\nparams: {w: {<<: *t}, v: *t}\nlayers: [op: exp]\n"
    rewritten = source(text).rewritten([parse_override("layers.0.name=a")], None, {}, {})
    assert rewritten.strip() == "params: {w: {value: .nan}, v: {value: .nan}}\nlayers: [{op: exp, name: a}]"


@pytest.mark.parametrize("name", ["true", "1e3", "a: b", "a, b", "# c", "x\ny", "größe", "'\"\\", "\u2028"])
def test_any_name_stays_text(source, name):
    rewritten = source(BEFORE).rewritten([], None, {}, {name: {"layout": [name + "."]}})
    assert source(rewritten).resolve().pins[name].layout == ((name + ".",),)


def test_json_stays_json(source):
    text = json.dumps({"cases": {}, "layers": [{"op": "exp"}], "matrix": {}}, indent="\t")
    rewritten = source(text).rewritten([], None, {"mesh": {"dp": 2}}, {})
    assert json.loads(rewritten) == {"layers": [{"op": "exp"}], "context": {"mesh": {"dp": 2}}}
