"""`shardlab grad` with an empty cache, at one size and at ten times that size."""

import json
import tempfile
from pathlib import Path

from harness import SPECS, Options, empty_cache, time_shardlab
from table import Row, Table

# The first fuses from end to end; products cut the second into many kernels.
CHAINS = {"element-wise chain": ["tanh", "mul", "sin", "add"], "chain of products": ["matmul", "tanh"]}
ROWS = {"norm_softmax": 4096, "mlp": 512}


def measure(options: Options) -> Table:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, operators in CHAINS.items():
            chains = {size: [write_chain(Path(folder), operators, size)] for size in (1000, 10_000)}
            rows += grow(name, chains)
    for name, base in ROWS.items():
        spec = SPECS / f"{name}.yaml"
        rows += grow(name, {size: [spec, "--set", f"dims.N={size}"] for size in (base, 10 * base)})
    return Table(rows)


def grow(name: str, arguments: dict[int, list]) -> list[Row]:
    rows = []
    for size, words in arguments.items():
        with empty_cache() as cache:
            run = time_shardlab("grad", *words, "--repeat", 5, cache=cache)
        figures = {"process_s": run.seconds, "step_s": run.report["timing"]["step_s"]["median"]}
        rows.append({"spec": name, "size": size, **figures, "memory_in_bytes": run.peak_memory})
    small, large = rows
    for key in ("process_s", "step_s", "memory_in_bytes"):
        large[f"{key.split('_')[0]}_growth_ratio"] = large[key] / small[key]
    return rows


def write_chain(folder: Path, operators: list[str], length: int) -> Path:
    layers = []
    for index in range(length):
        operator = operators[index % len(operators)]
        weight = [] if operator in ("tanh", "sin") else ["w"]
        layers.append({"name": f"x{index + 1}", "op": operator, "inputs": [f"x{index}", *weight]})
    tensor = {"shape": [32, 32], "init": {"normal": [0, 0.2]}}
    path = folder / f"chain_{length}.yaml"
    path.write_text(json.dumps({"inputs": {"x0": tensor}, "params": {"w": tensor}, "layers": layers}))
    return path
