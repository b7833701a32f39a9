"""Sound programs pass, and are really compared. The models are checked through the pytest plugin."""

from pathlib import Path

import numpy as np
import pytest
from host_gpu import HostGpu
from random_graphs import RandomGraph
from sharded_networks import random_network
from specs import spec_from

from shardlab.engine import check, load
from shardlab.engine.checks import checker
from shardlab.engine.checks.batch import Settings, list_jobs, run_jobs
from shardlab.engine.ops import OPERATORS
from shardlab.engine.runtime.machine import Processor
from shardlab.models import shipped

SPECS = Path(__file__).parents[2] / "specs"

AWKWARD = [np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.5, 2, -3, 1e-8, -1e-20, 1e-39, 1e-44, 20, -20, 88.7]
AWKWARD += [-104, 700, 65504, 1e10, -1e19, 3e38, 1.0000001, 0.9999999, np.pi]


def statuses(report):
    assert report.passed, report.verdicts
    return {verdict.check: verdict.status for verdict in report.verdicts}


def unshipped_jobs():
    """The combinations of the example specs that are not also models."""

    def body(path):
        return [x for x in path.read_text("utf-8").splitlines() if not x.startswith(("description:", "#"))]

    models = [body(path) for path in shipped().values()]
    paths = [
        path for folder in ("core", "edge", "sharding") for path in sorted(SPECS.glob(f"{folder}/*.yaml"))
    ]
    return list_jobs([str(path) for path in paths if body(path) not in models])


@pytest.mark.parametrize("job", unshipped_jobs(), ids=lambda x: f"{Path(x.spec).stem}-{x.combination.name}")
def test_the_example_specs(job):
    (report,) = run_jobs([job], Settings())
    assert report.passed, report.verdicts


@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize("op", ["floor", "tan", "exp", "acosh", "reciprocal", "atanh"])
def test_steps_poles_and_overflow_after_a_reordered_sum(op, seed):
    spec = load(SPECS / "core/elementwise_wide.yaml", overrides={"context.seed": seed, "layers.act.op": op})
    assert list(statuses(check(spec, skip="expect")).values()) == ["passed"] * 3


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_every_elementwise_operator_on_awkward_values(dtype):
    operators = [x for x in OPERATORS.values() if x.family in ("unary", "binary") and x.name != "cast"]
    operators = [x for x in operators if x.complex or dtype != "complex64"]
    operands = {x.name: [f"{x.name}{i}" for i in range(x.arity[0])] for x in operators}
    grids = np.meshgrid(AWKWARD, AWKWARD)
    arrays = {name: grid for names in operands.values() for name, grid in zip(names, grids, strict=False)}
    written = {
        "dtype": dtype,
        "inputs": {name: {"shape": list(grid.shape)} for name, grid in arrays.items()},
        "layers": [{"name": f"y_{op}", "op": op, "inputs": names} for op, names in operands.items()],
        "outputs": [f"y_{op}" for op in operands],
    }
    found = statuses(check(spec_from(written), arrays=arrays))
    assert found["reference"] == found["gradient"] == "passed"


@pytest.mark.parametrize("seed", range(40))
def test_random_sharded_networks(seed):
    written = random_network(seed) | {"dtype": ["float32", "float16", "bfloat16", "float64"][seed % 4]}
    written["context"]["mode"] = "pynative"
    assert statuses(check(spec_from(written), skip="reference"))["sharding"] == "passed"


@pytest.mark.parametrize(("seed", "dtype"), [(0, "float32"), (1, "float16"), (2, "bfloat16")])
def test_random_fused_networks(seed, dtype):
    assert statuses(check(spec_from(RandomGraph(seed, dtype).spec)))["reference"] == "passed"


def test_kinks_ties_narrowing_casts_and_stopped_gradients():
    written = """
    inputs: {x: {value: [0, 0, 1e-7, -2, 3, 3, 0.1]}}
    layers:
      - {name: a, op: relu}
      - {name: b, op: abs, inputs: [x]}
      - {name: c, op: maximum, inputs: [a, b]}
      - {name: d, op: cast, dtype: bfloat16}
      - {name: e, op: stop_gradient}
      - {name: f, op: mul, inputs: [d, e]}
      - {name: g, op: max}
    outputs: [f, g]
    """
    assert statuses(check(spec_from(written), only="gradient")) == {"gradient": "passed"}


def test_nested_rules_with_params_and_an_argument_passed_twice():
    written = """
    inputs: {x: {shape: [3, 4]}}
    functions:
      times:
        args: [a, b]
        layers: [{op: mul, inputs: [a, b]}]
        backward:
          args: [a, b, y, g]
          layers: [{name: da, op: mul, inputs: [g, b]}, {name: db, op: mul, inputs: [g, a]}]
          returns: [da, db]
      scaled_square:
        args: [v]
        params: {w: {shape: [4]}}
        layers: [{name: s, op: times, inputs: [v, v]}, {op: mul, inputs: [s, w]}]
        backward:
          args: [v, y, g]
          layers:
            - {name: q, op: div, inputs: [y, v]}
            - {name: s, op: mul, inputs: [q, 2]}
            - {op: mul, inputs: [s, g]}
    layers: [{name: one, op: scaled_square, recompute: true}, {name: two, op: times, inputs: [one, one]}]
    """
    assert statuses(check(spec_from(written)))["gradient"] == "passed"


def test_attention_that_rounds_its_products_as_a_gpu_does(monkeypatch):
    gpu = Processor(HostGpu(), np)
    monkeypatch.setattr(
        checker, "find_processor", lambda x, _: gpu if x.mode == "graph" else Processor(None, np)
    )
    written = """
    context: {device_target: gpu}
    dtype: bfloat16
    inputs: {q: &heads {shape: [2, 20, 16]}, k: *heads, v: *heads, g: *heads}
    layers: [{name: out, op: attention, inputs: [q, k, v], causal: true}]
    grad: {cotangent: {out: g}}
    """
    assert statuses(check(spec_from(written), only="reference")) == {"reference": "passed"}


@pytest.mark.parametrize(
    ("layers", "warning"),
    [
        ("{name: a, op: neg}, {name: b, op: log}, {op: exp}", "b (log): NaN first appears in its result"),
        (
            "{name: a, op: exp}, {name: b, op: exp}, {op: neg}",
            "b (exp): infinity first appears in its result",
        ),
        (
            "{name: a, op: floor}, {name: b, op: sub, inputs: [x, a]}, {name: c, op: sqrt}",
            "c (sqrt): infinity",
        ),
        ("{name: a, op: where, inputs: [x, x, -inf]}, {op: softmax}", None),
    ],
)
def test_the_first_layer_that_is_not_finite_is_a_warning(layers, warning):
    report = check(spec_from(f"{{inputs: {{x: {{value: [0, 5.0]}}}}, layers: [{layers}]}}"))
    assert report.passed
    assert [text[: len(warning)] for text in report.warnings] == ([warning] if warning else [])


def test_a_check_that_compares_nothing_is_skipped():
    report = check(spec_from("{inputs: {x: {shape: [0, 3]}}, layers: [{op: exp}]}"))
    assert report.status == "skipped" and all(verdict.message for verdict in report.verdicts)
