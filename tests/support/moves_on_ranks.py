"""Run under mpiexec: makes seeded moves on real ranks, and compares each with the played move."""

import json
import random
import sys
from collections import Counter

import ml_dtypes
import numpy as np
from host_nccl import cupy_on

from shardlab.engine.runtime import carrier, world
from shardlab.engine.runtime.communicator import Played
from shardlab.engine.shard.layout import Cut, Digit, Layout, as_set
from shardlab.engine.shard.reshard import route
from shardlab.schema.errors import ShardlabError

RANKS = 6
MESHES = [[Digit(2, 3), Digit(3, 1)], [Digit(3, 2), Digit(2, 1)], [Digit(6, 1)]]
SHAPES = [(), (1,), (12,), (7, 5), (6, 12), (12, 6, 6), (2, 0)]
DTYPES = ["float32", "float64", "complex64", "int64", "int8", "bool", "float16", ml_dtypes.bfloat16]


def random_layout(rng, shape, pending):
    dims, owed = [[] for _ in shape], []
    for digit in rng.sample(mesh := rng.choice(MESHES), len(mesh)):
        rng.choice([*dims, [], *[owed] * pending]).append(digit)
    return Layout(tuple(map(Cut.of, dims, shape)), as_set(owed))


def random_moves(seed):
    rng = random.Random(seed)
    shape, dtype = rng.choice(SHAPES), np.dtype(rng.choice(DTYPES))
    source, target = random_layout(rng, shape, True), random_layout(rng, shape, False)
    if source.pending and dtype.kind != "c":
        source = source._replace(combiner=rng.choice(["sum", "sum", "max", "min"]))
    return [(move, dtype) for move in route(shape, dtype.itemsize, source, target, RANKS)]


def random_block(rng, shape, dtype):
    """Sums of these are exact in any order in 32 bits, and round in 16."""
    values = np.array(rng.integers(-4000, 4000, shape))
    if dtype.kind not in "bi":
        values = np.where(rng.random(shape) < 0.05, np.nan, values) * (1 + 2j if dtype.kind == "c" else 1)
    return np.asarray(values).astype(dtype)


def compare(communicator, xp, seeds):
    """How many moves of each kind were made, as a collective or as messages."""
    (rank,), seen = communicator.ranks, Counter()
    for seed in seeds:
        for move, dtype in random_moves(seed):
            rng, ranks = np.random.default_rng(seed), range(RANKS)
            sources = {r: random_block(rng, move.source.local_shape(move.shape, r), dtype) for r in ranks}
            targets = {r: np.empty(move.target.local_shape(move.shape, r), dtype) for r in ranks}
            Played(RANKS).move(np, move, sources, targets)
            found = xp.empty(targets[rank].shape, dtype)
            communicator.move(xp, move, {rank: xp.array(sources[rank])}, {rank: found})
            np.testing.assert_array_equal(found.astype(complex), targets[rank].astype(complex), str(move))
            seen[f"{move.kind} {'collective' if carrier.is_collective(move, dtype) else 'messages'}"] += 1
    return seen


def main(count):
    communicator = world.communicator(RANKS)
    report = {"host": compare(communicator, np, range(count))}

    own_gpu = cupy_on(str(communicator.gpu))
    report["own_gpus"] = compare(communicator, own_gpu, range(count))
    report["own_gpus_calls"] = sorted(own_gpu.cuda.nccl.calls)

    shared_gpu = cupy_on(str(communicator.gpu % 2))
    report["shared_gpus"] = compare(communicator, shared_gpu, range(count // 4))
    report["shared_gpus_calls"] = sorted(shared_gpu.cuda.nccl.calls)

    lacking = cupy_on(str(communicator.gpu))
    lacking.cuda.nccl.available = communicator.gpu != 4
    try:
        compare(communicator, lacking, range(count))
    except ShardlabError as error:
        report["no_nccl"] = str(error)

    carrier.LARGEST_MESSAGE = 40
    report["large"] = compare(communicator, np, range(count, count + count // 4))
    if communicator.is_root:
        print(json.dumps(report))


if __name__ == "__main__":
    with world.job():
        main(int(sys.argv[1]))
