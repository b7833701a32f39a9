"""Moves against a count made element by element."""

import random
from math import prod

import numpy as np
import pytest

from shardlab.engine.shard.layout import Cut, Layout, Mesh, joined
from shardlab.engine.shard.regroup import carry
from shardlab.engine.shard.reshard import route

MESHES = [{"a": 2, "b": 2, "c": 2}, {"a": 2, "b": 3}, {"a": 3, "b": 2}, {"a": 5}]


def random_layout(rng, mesh, shape):
    dealt = [[] for _ in range(len(shape) + 1)]
    for axis in rng.sample(list(mesh.axes.values()), len(mesh.axes)):
        rng.choice(dealt).append(axis)
    return Layout(tuple(Cut.of(digits, size) for digits, size in zip(dealt, shape, strict=False)))


def elements(layout, shape, rank):
    numbers = np.arange(prod(shape)).reshape(shape)
    return numbers[tuple(slice(*span) for span in layout.box(shape, rank))].ravel().tolist()


def test_blocks_start_at_the_ceiling():
    cut = Cut(joined(Mesh.of(4, {"a": 4}).axes.values()))
    assert [cut.bounds(30, rank) for rank in range(4)] == [(0, 8), (8, 15), (15, 23), (23, 30)]
    assert [cut.bounds(3, rank) for rank in range(4)] == [(0, 1), (1, 2), (2, 3), (3, 3)]


@pytest.mark.parametrize("seed", range(4))
def test_every_reshard_moves_the_lower_bound(seed):
    rng = random.Random(seed)
    for _ in range(100):
        sizes = rng.choice(MESHES)
        ranks, shape = prod(sizes.values()), tuple(rng.randint(1, 9) for _ in range(rng.randint(1, 3)))
        # The two layouts may come from device matrices that do not line up.
        other = rng.choice([each for each in MESHES if prod(each.values()) == ranks])
        source, target = (random_layout(rng, Mesh.of(ranks, each), shape) for each in (sizes, other))
        lacking = [set(elements(target, shape, r)) - set(elements(source, shape, r)) for r in range(ranks)]
        moves = route(shape, 4, source, target, ranks)
        assert sum(move.nbytes for move in moves) == 4 * max(map(len, lacking))
        assert len(moves) <= 1


@pytest.mark.parametrize("seed", range(4))
def test_cuts_carried_across_a_reshape_keep_every_element_in_place(seed):
    rng = random.Random(seed)
    for _ in range(150):
        sizes = rng.choice(MESHES)
        mesh = Mesh.of(prod(sizes.values()), sizes)
        primes = [rng.choice([1, 2, 2, 3, 5]) for _ in range(5)]
        shapes = []
        for _ in range(2):
            rng.shuffle(primes)
            low, high = sorted(rng.sample(range(6), 2))
            shapes.append((prod(primes[:low]), prod(primes[low:high]), prod(primes[high:])))
        before, after = carry(shapes[0], random_layout(rng, mesh, shapes[0]).cuts, shapes[1])
        for rank in range(mesh.ranks):
            assert elements(Layout(before), shapes[0], rank) == elements(Layout(after), shapes[1], rank)


def test_a_merged_dimension_keeps_its_uneven_blocks():
    four = Cut(joined(Mesh.of(4, {"a": 4}).axes.values()))
    before, (merged,) = carry((30, 16), (four, Cut()), (480,))
    assert before == (four, Cut())
    assert [merged.bounds(480, rank)[0] for rank in range(4)] == [0, 128, 240, 368]
