"""Bytes that the busiest of 8 devices receives, summed over collectives, beside those in XLA's compiled
program for host devices. Networks go forward and backward; reshards go one way on a 2x2x2 mesh."""

import random
import statistics

from harness import EIGHT_HOST_DEVICES, TEST_SPECS, BenchmarkError, Options, progress
from race import Worker
from table import Row, Table

RESHARDS = 100
SHAPE = [32, 32, 32]

# Sized for 8 devices, and evenly, because JAX refuses uneven inputs.
NETWORKS: dict[str, dict[str, object]] = {
    "core/matmul_exp": {},
    "sharding/data_parallel": {
        "context.device_num": 8,
        "inputs.x.shape": [32, 16],
        "inputs.labels.shape": [32],
    },
    "sharding/tensor_parallel_block": {"context.mesh.tp": 8, "dims.H": 8},
}


def measure(options: Options) -> Table:
    rows = []
    with Worker(EIGHT_HOST_DEVICES) as xla, Worker() as ours:
        for name, overrides in NETWORKS.items():
            progress(name)
            spec = TEST_SPECS / f"{name}.yaml"
            theirs = xla.call(
                "with_xla:step_bytes", spec.stem, ours.call("ours:inputs", spec, None, overrides)
            )
            rows.append(compare(spec.stem, ours.call("ours:comm_bytes", spec, overrides, True), theirs))
        progress("reshards")
        generator = random.Random(0)
        moves = [
            reshard(ours, xla, random_layout(generator), random_layout(generator)) for _ in range(RESHARDS)
        ]
    rows.append(compare(f"{RESHARDS} random reshards", *map(sum, zip(*moves, strict=True))))
    ratios = [theirs / mine for mine, theirs in moves if mine]
    summary = {
        "reshards_that_must_move_data": len(ratios),
        "on_those,_XLA_over_shardlab_in_geometric_mean_ratio": statistics.geometric_mean(ratios),
        "at_least_ratio": min(ratios),
        "at_most_ratio": max(ratios),
    }
    return Table(rows, summary)


def compare(name: str, mine: int, theirs: int) -> Row:
    return {
        "spec": name,
        "shardlab_bytes": mine,
        "XLA_bytes": theirs,
        "XLA_over_shardlab_ratio": theirs / mine,
    }


def random_layout(generator: random.Random) -> list[list[str]]:
    """Each mesh axis cuts one dimension, or none."""
    dimensions = {axis: generator.randrange(len(SHAPE) + 1) for axis in generator.sample("abc", 3)}
    return [[axis for axis in dimensions if dimensions[axis] == each] for each in range(len(SHAPE))]


def reshard(ours: Worker, xla: Worker, before: list[list[str]], after: list[list[str]]) -> tuple[int, int]:
    source, target = ([axes or None for axes in layout] for layout in (before, after))
    overrides = {"inputs.x": {"shape": SHAPE, "layout": source}, "layers.out.layout": target}
    mine = ours.call("ours:comm_bytes", TEST_SPECS / "sharding" / "reshard.yaml", overrides, False)
    theirs = xla.call("with_xla:reshard_bytes", SHAPE, before, after)
    if mine and not theirs:
        raise BenchmarkError(f"from {source} to {target}, shardlab moves {mine} bytes and XLA none")
    return mine, theirs
