import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from shardlab.engine.runtime import measuring
from shardlab.engine.runtime.program import Program

SHAPES = [(128, 32), (32, 64), (64, 64)]
EAGER = ("--mode", "pynative")


def random_arrays(names, shapes=SHAPES):
    random = np.random.default_rng(0)
    return {
        x: random.uniform(-0.3, 0.3, shape).astype(np.float32) for x, shape in zip(names, shapes, strict=True)
    }


@pytest.mark.parametrize("mode", ["graph", "pynative"])
@pytest.mark.parametrize(
    ("model", "names", "function", "slope"),
    [
        ("matmul_exp", ["x", "w1", "w2"], np.exp, np.exp),
        ("matmul_pow", ["x", "y", "b"], np.square, lambda h: 2 * h),
    ],
)
def test_loaded_data_gives_numpys_results(report, mode, model, names, function, slope):
    np.savez("in.npz", **(given := random_arrays(names)))
    found = report("grad", model, "--mode", mode, "--load", "in.npz", "--save", "out.npz")
    assert found["backend"] == {"graph": "c", "pynative": "numpy"}[mode]

    x, w1, w2 = (array.astype(np.float64) for array in given.values())
    h, ones = x @ w1, np.ones((128, 64))
    dh = ones @ w2.T * slope(h)
    gradients = [dh @ w1.T, x.T @ dh, function(h).T @ ones]
    wanted = {"out": function(h) @ w2} | {f"grad.{n}": g for n, g in zip(names, gradients, strict=True)}
    saved = np.load("out.npz")
    assert list(saved) == list(wanted)
    for key, array in wanted.items():
        np.testing.assert_allclose(saved[key], array, rtol=0, atol=1e-5 * np.abs(array).max())


def test_two_adam_steps_through_one_state_file_equal_numpys(report):
    state = random_arrays(["w", "b"], [(16, 8), (8,)])
    np.savez("start.npz", **state)
    state = {name: array.astype(np.float64) for name, array in state.items()}
    random = np.random.default_rng(1)
    for t, flags in enumerate([["start.npz", "--partial-load"], ["state.npz"]], 1):
        gradients = {x: random.normal(size=state[x].shape).astype(np.float32) for x in ("w", "b")}
        np.savez("gradients.npz", **{f"grad.{name}": g for name, g in gradients.items()})
        found = report("run", "adam_step", "--load", *flags, "--load", "gradients.npz", "--save", "state.npz")
        assert found["warnings"] == [] and found["outputs"]["steps"]["value"] == t
        for name, g in gradients.items():
            m = state[f"m.{name}"] = 0.9 * state.get(f"m.{name}", 0) + 0.1 * g
            v = state[f"v.{name}"] = 0.999 * state.get(f"v.{name}", 0) + 0.001 * g * g
            state[name] -= 0.001 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        for name, array in state.items():
            np.testing.assert_allclose(np.load("state.npz")[name], array, rtol=1e-5, atol=1e-7)


def test_the_json_report_has_its_fields(report):
    found = report("grad", "matmul_exp", "--repeat", 5, "--profile", "--set", "context.global_rank=3")
    plan, step = found["plan"], found["timing"]["step_s"]
    assert (found["version"], found["name"], found["processes"], found["warnings"]) == (
        1,
        "matmul_exp",
        1,
        [],
    )
    assert (found["outputs"]["out"]["shape"], found["outputs"]["out"]["dtype"]) == ([128, 64], "float32")
    assert list(found["grads"]) == ["x", "w1", "w2"]
    assert step["runs"] == 5 and 0 < step["min"] <= step["median"] <= step["max"]
    assert found["timing"]["compile_s"] > 0
    assert plan["tensors"]["x"]["block"] == [[0, 64], [16, 32]]
    assert plan["comm_bytes"] == sum(move["bytes"] for move in plan["collectives"]) > 0
    assert plan["peak_bytes"] == sum(plan["memory"].values())
    assert plan["predicted_step_s"] == pytest.approx(plan["predicted_compute_s"] + plan["predicted_comm_s"])
    first = {"pass": "forward", "kind": "reduce_scatter", "layer": "h", "tensor": "h", "dtype": "float32"}
    assert plan["collectives"][0].items() >= (first | {"axes": [], "group_size": 2, "bytes": 4096}).items()
    assert len(found["profile"]) == found["kernels"] + len(plan["collectives"])
    assert sum(row["flops"] for row in found["profile"]) == 3 * 2 * 128 * 64 * (32 + 64) // 8

    planned = report("plan", "matmul_exp", "--set", "context.global_rank=3")
    assert planned["plan"] == plan and planned.keys() == found.keys() - {"timing", "profile"}


def test_communication_is_timed_where_it_is_apart_from_the_kernels(report):
    timing = report("run", "matmul_exp", *EAGER)["timing"]
    assert 0 < timing["communication_s"] < timing["step_s"]["median"]
    assert report("run", "matmul_exp")["timing"]["communication_s"] is None


@pytest.mark.parametrize(("seconds", "steps", "runs"), [(1.0, 1, 1), (1 / 64, 14, 13), (1e-6, 1001, 1000)])
def test_steps_are_timed_for_a_fifth_of_a_second(shardlab, monkeypatch, spec, seconds, steps, runs):
    taken, step = [], Program.step
    monkeypatch.setattr(Program, "step", lambda program: taken.append(step(program)))
    monkeypatch.setattr(measuring, "perf_counter", lambda: len(taken) * seconds)
    result = shardlab("run", spec("inputs: {x: {value: 1}}\nlayers: [{op: exp}]"), *EAGER, "--format", "json")
    assert (len(taken), json.loads(result.stdout)["timing"]["step_s"]["runs"]) == (steps, runs)


@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "float16", "bfloat16", "float64", "complex64"])
def test_statistics_of_uneven_blocks_equal_numpys_of_the_whole(report, spec, monkeypatch, dtype):
    monkeypatch.setattr(measuring, "CHUNK", 7)
    path = spec(
        f"context: {{device_num: 6}}\ninputs: {{x: {{shape: [2, 50], dtype: {dtype}, layout: [3, 1]}}}}\n"
        "layers: [{name: y, op: transpose}]"
    )
    found = report("run", path, *EAGER, "--save", "y.npz")["outputs"]["y"]
    y = np.load("y.npz")["y"].astype(np.complex128)
    y = np.abs(y) if dtype == "complex64" else y.real
    figures = [found[key] for key in ("min", "mean", "max", "non_finite")]
    assert figures == pytest.approx([y.min(), y.mean(), y.max(), 0], rel=1e-12)


def test_what_json_has_no_number_for_is_text_and_nan_is_a_warning(report, shardlab, spec):
    path = spec(
        "inputs: {a: {value: nan}, b: {value: -inf}, c: {value: 1+2j, dtype: complex64},"
        " d: {value: [1.7e308, inf, 1.5e308], dtype: float64}, e: {shape: [0, 2]}}\n"
        "layers: [{name: t, op: equal, inputs: [c, c]}, {name: n, op: add, inputs: [1, 2]}]\n"
        "outputs: [a, b, c, d, e, t, n]"
    )
    found = report("run", path, *EAGER)
    outputs = found["outputs"]
    assert [outputs[name]["value"] for name in "abctn"] == ["nan", "-inf", "1+2j", True, 3]
    assert (outputs["d"]["mean"], outputs["d"]["non_finite"]) == (pytest.approx(1.6e308), 1)
    assert outputs["e"]["min"] is None and "value" not in outputs["e"]
    assert len(found["warnings"]) == 1 and "NaN or overflow in a, b, d" in found["warnings"][0]
    assert "warning: NaN or overflow" in shardlab("run", path, *EAGER, "--repeat", 1).stdout


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ([], ["w1", "w2"]),
        (["--no-grad", "w1"], ["w2"]),
        (["--wrt", "w2", "--wrt", "x"], ["w2", "x"]),
        (["--no-grad", "w1", "--no-grad", "w2"], []),
    ],
)
def test_flags_choose_the_gradients(report, flags, names):
    assert list(report("grad", "matmul_exp", *EAGER, "--set", "grad.no_grad=[x]", *flags)["grads"]) == names


def test_without_a_compiler_graph_mode_runs_on_numpy_and_says_so(process):
    result = process("grad", "matmul_exp", "--repeat", "1", "--format", "json", CC="/nonexistent")
    found = json.loads(result.stdout)
    assert found["backend"] == "numpy" and "no C compiler" in found["warnings"][0]


def test_loading_follows_its_rules(report, refusal):
    arrays = random_arrays(["x", "w1", "w2"])
    save_file({"w1": arrays["w1"], "spare": arrays["x"]}, "some.safetensors")
    np.savez("rest.npz", w2=arrays["w2"])
    np.savez("input.npz", x=arrays["x"])
    np.savez("nothing.npz", z=arrays["x"])
    np.savez("shape.npz", x=arrays["w1"])
    run = ("run", "matmul_exp", *EAGER, "--load")

    assert "not w2" in refusal(*run, "some.safetensors")
    assert "supplies no input or param" in refusal(*run, "nothing.npz")
    assert "[128, 32]" in refusal(*run, "shape.npz")
    assert report(*run, "input.npz")["warnings"] == []
    assert "spare" in report(*run, "some.safetensors", "--partial-load")["warnings"][0]
    report(*run, "some.safetensors", "--load", "rest.npz", "--save-inputs", "used.safetensors")
    used = load_file("used.safetensors")
    assert used.keys() == arrays.keys()
    assert [np.array_equal(used[name], array) for name, array in arrays.items()] == [False, True, True]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--save", "out.txt"], ".npz or .safetensors"),
        (["--save-inputs", "missing/out.npz"], "does not exist"),
        (["--save", "a.npz", "--save-inputs", "./a.npz"], "both name"),
    ],
)
def test_a_file_that_cannot_be_written_is_refused_before_compiling(refusal, monkeypatch, flags, words):
    monkeypatch.setattr("shardlab.engine.api.compile", None)
    assert words in refusal("run", "matmul_exp", *flags)


def test_results_that_a_file_cannot_hold_are_refused_before_running(refusal, monkeypatch, spec, tmp_path):
    monkeypatch.setattr(Program, "step", None)
    path = spec("dtype: complex128\ninputs: {x: {shape: [2]}}\nlayers: [{name: grad.x, op: exp}]")
    assert "complex128" in refusal("run", path, *EAGER, "--save", "out.safetensors")
    assert "'grad.x'" in refusal("grad", path, *EAGER, "--save", "out.npz")
    assert [file.name for file in tmp_path.iterdir()] == [path]
