"""Fused against unfused, forward and backward, on seeded random specs."""

import random

import numpy as np
import pytest
from interpreted import Interpreter
from operator_calls import Calls, draw
from random_graphs import RandomGraph
from specs import assert_alike, results_of, spec_from

from shardlab.engine.api import target_of, trace_and_place
from shardlab.engine.pipeline import Partitioned
from shardlab.engine.runtime.communicator import Played
from shardlab.engine.runtime.launch import launch
from shardlab.engine.runtime.machine import Processor
from shardlab.kernels.cpu.device import CpuDevice
from shardlab.schema.dtypes import DType

KINDS = {
    "mixed": {},
    "equal-sizes": {"sizes": [2, 2, 2, 1, 4]},
    "empty": {"sizes": [0, 1, 2, 2, 3, 3, 4]},
    "bfloat16": {"dtype": "bfloat16"},
}


@pytest.mark.parametrize("seed", range(0, 20, 2))
@pytest.mark.parametrize("kind", KINDS)
def test_fused_equals_unfused(kind, seed):
    spec = RandomGraph(seed, steps=3 + seed, **KINDS[kind]).spec
    assert_alike(results_of(spec, Interpreter()), results_of(spec))


@pytest.mark.parametrize("seed", [*range(10), 2115])
def test_recomputed_and_data_parallel_equals_plain(seed):
    spec = RandomGraph(seed, steps=18).spec
    names, outputs = list(spec["inputs"]), spec["outputs"]
    wrapped = spec | {
        "context": {"device_num": 2, "parallel_mode": "data_parallel"},
        "functions": {"whole": {"args": names, "layers": spec["layers"], "returns": outputs}},
        "layers": [{"name": "call", "op": "whole", "inputs": names, "recompute": True}],
        "outputs": {name: f"call.{i}" for i, name in enumerate(outputs)},
    }
    assert_alike(results_of(wrapped, Interpreter()), results_of(spec))


@pytest.mark.parametrize("seed", range(100, 104))
def test_generated_code_equals_unfused(seed):
    spec = RandomGraph(seed).spec
    assert_alike(results_of(spec, CpuDevice()), results_of(spec))


def run_tapped(written, device):
    """The results, and each marked value that the program keeps."""
    spec = spec_from(written)
    network, placed = trace_and_place(spec)
    target = target_of(spec.context, compiled=device is not None)
    partitioned = Partitioned.of(network, placed.mesh, placed.placement, target, grad=True)
    program = launch(partitioned, Processor(device, np), Played(1), tapped=True)
    results, schedule = program.run(), program.programs[0].schedule
    taps = {
        f"{kind} {position} of {layer.name}": program.block(0, versions[0].node)
        for (kind, layer, position), versions in partitioned.graph.versions.items()
        if schedule.graph.blocks[versions[0].node] in schedule.kept
    }
    return results.outputs | {f"grad.{name}": x for name, x in results.grads.items()}, taps


@pytest.mark.parametrize(
    ("seed", "open_device"), [*((seed, Interpreter) for seed in range(15)), (100, CpuDevice)]
)
def test_taps_hold_each_layers_values_and_change_no_result(seed, open_device):
    spec = RandomGraph(seed).spec
    results, taps = run_tapped(spec, open_device())
    for name, untapped in results_of(spec, open_device()).items():
        np.testing.assert_array_equal(results[name], untapped, name)
    unfused = run_tapped(spec, None)[1]
    shared = taps.keys() & unfused.keys()
    assert len(shared) > 0.8 * len(unfused)
    assert_alike({name: taps[name] for name in shared}, {name: unfused[name] for name in shared})


def test_random_broadcasts_equal_numpy():
    chance, calls, padded = random.Random(0), Calls(weighted=True), {}
    for number in range(60):
        shape = chance.choices([0, 1, 2, 3, 3, 5, 17], k=chance.randint(0, 4))
        start = chance.randint(0, len(shape))
        stop, axis = chance.choice([(len(shape), -1), (chance.randint(start, len(shape)), start)])
        high, low = (
            draw([chance.choice([1, size, size]) for size in sizes], DType.FLOAT64, seed=number)
            for sizes in (shape, shape[start:stop])
        )
        pairs = [(high, high), (low, low.reshape((1,) * start + low.shape + (1,) * (len(shape) - stop)))]
        chance.shuffle(pairs)
        calls.add(f"y{number}", "mul", [given for given, _ in pairs], axis=axis)
        padded[f"y{number}"] = [aligned for _, aligned in pairs]
    found, expected = [calls.run(device) for device in (None, Interpreter())], {}
    for name, pair in padded.items():
        expected[name] = np.asarray(pair[0] * pair[1])
        for i, x in enumerate(pair):
            terms = calls.arrays[f"{name}.g"] * pair[1 - i]
            total = terms.sum(tuple(dim for dim, size in enumerate(x.shape) if size == 1))
            expected[f"grad.{name}.in{i}"] = np.reshape(total, calls.arrays[f"{name}.in{i}"].shape)
    for results in found:
        assert_alike(results, expected)
