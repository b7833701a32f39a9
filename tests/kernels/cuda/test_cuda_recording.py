"""A graph with parallel branches does what its launches would do in order."""

import numpy as np
import pytest
from host_gpu import HostGpu, on_host_and_gpu
from nest_reference import interpret

from shardlab.engine import compile, load
from shardlab.kernels.cuda import products
from shardlab.kernels.cuda.schedule import STREAMS, Slot, schedule
from shardlab.kernels.device import Launch, Span
from shardlab.kernels.nest import Access, Load, Nest, Reduce, Store
from shardlab.kernels.routines import Product, Transfer
from shardlab.schema.dtypes import DType

F64 = DType.FLOAT64
COLUMN_MAXIMA = Nest(  # In two stages, through scratch memory.
    *(1, 1100, 2),
    (Load(Access(0, F64, row=((11, 2), (100, 0)), column=((2, 1),))), Reduce(0, "max", "rows")),
    (Store(1, Access(1, F64, column=((2, 1),))),),
)
KERNELS = [
    (COLUMN_MAXIMA, (22, 2)),
    (Transfer(F64, (16,), 2, (1,), (1,), "min"), (16, 16, 16)),
    (Transfer(F64, (9,), 1, (1,), (1,)), (9, 9)),
    (Product(F64, (), 3, 3, 2, (2, 1), (3, 1), (3, 1)), (6, 6, 9)),
]


def step(reads, write):
    return [Span(100 * n, 100, n == write) for n in (*reads, write)]


def test_independent_launches_fork_and_join():
    diamond = [step([0], 1), step([1], 2), step([1], 3), step([2, 3], 4)]
    assert list(schedule(diamond)) == [Slot(0, ()), Slot(0, ()), Slot(1, (0,)), Slot(1, (1,))]


def test_a_chain_needs_no_events_and_readers_do_not_wait_for_each_other():
    assert set(schedule([step([n], n + 1) for n in range(50)])) == {Slot(0, ())}
    readers = list(schedule([step([0], n + 1) for n in range(2 * STREAMS)]))
    assert readers == [Slot(n % STREAMS, ()) for n in range(2 * STREAMS)]


def test_a_small_step_waits_only_for_the_values_that_it_needs():
    overrides = {"context.device_target": "gpu", "context.parallel_mode": "stand_alone"}
    program = compile(load("matmul_exp", overrides=overrides), grad=True, device=HostGpu())
    depths = []
    for _, earlier in program.runner.segments[0].recording._graph.nodes:
        depths.append(1 + max((depths[node] for node in earlier), default=0))
    assert len(depths) >= 8
    assert max(depths) == 4  # A product, exp, its gradient, and a product again.


@on_host_and_gpu
@pytest.mark.parametrize("seed", range(4))
def test_overlapping_launches_give_the_results_of_running_in_order(open_device, seed, monkeypatch):
    monkeypatch.setattr(products, "MOST_TERMS", 0)
    device, random = open_device(), np.random.default_rng(seed)
    start = random.uniform(-1, 1, 32 * 24)
    memory = device.allocate(start.nbytes).view(np.float64)
    memory[:] = device.xp.asarray(start)
    expected, launches = start.copy(), []
    for choice in random.integers(len(KERNELS), size=80):
        kernel, sizes = KERNELS[choice]
        firsts = 32 * random.permutation(24)[: len(sizes)] + random.integers(10, size=len(sizes))
        interpret(kernel, [expected[first:] for first in firsts])
        spans = [
            Span(device.address(memory) + 8 * int(first), 8 * size, n == len(sizes) - 1)
            for n, (first, size) in enumerate(zip(firsts, sizes, strict=True))
        ]
        launches.append(Launch(kernel, tuple(spans)))
    assert len({slot.stream for slot in schedule([launch.arguments for launch in launches])}) == STREAMS

    recording = device.record(launches)
    assert memory.tolist() == start.tolist(), "recording must run nothing"
    recording.run()
    np.testing.assert_allclose(memory.tolist(), expected, atol=1e-12)
    memory[:] = device.xp.asarray(start)
    seconds = recording.profile()
    np.testing.assert_allclose(memory.tolist(), expected, atol=1e-12)
    assert len(seconds) == len(launches) and min(seconds) > 0


@on_host_and_gpu
def test_a_recording_may_be_empty(open_device):
    recording = open_device().record([])
    recording.run()
    assert recording.profile() == []
