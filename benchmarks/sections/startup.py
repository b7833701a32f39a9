"""Whole process, from start to first gradient, with an empty cache and then with what that run left.
JAX keeps no cache unless told to, so both of its runs compile."""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from harness import HERE, KEEP_PAGES, SHARDLAB, SPECS, Options, empty_cache, time_command
from race import Worker
from table import Row, Table

from sections.speed import PEERS


def measure(options: Options) -> Table:
    rows, summary = [], {}
    for name in options.select(["small_chain", "transformer_block"]):
        spec = SPECS / f"{name}.yaml"
        times = {"shardlab": cold_and_warm([SHARDLAB, "grad", spec, "--format", "json"], {})}
        with tempfile.TemporaryDirectory() as folder:
            inputs = Path(folder, "inputs.npz")
            with Worker() as ours:
                np.savez(inputs, **ours.call("ours:inputs", spec))
            for peer in ("torch.compile", "jax.jit"):
                script = [sys.executable, HERE / "first_gradient.py", PEERS[peer], name, inputs]
                times[peer] = cold_and_warm(script, KEEP_PAGES)
        rows += [{"spec": name, "contender": contender, **row} for contender, row in times.items()]
        for state, peer in (("cold", "torch.compile"), ("warm", "jax.jit")):
            speedup = times[peer][f"{state}_s"] / times["shardlab"][f"{state}_s"]
            summary[f"{name}_{state}_speedup_over_{peer}_ratio"] = speedup
    summary["shardlab_--help_s"] = time_command([SHARDLAB, "--help"], {}).seconds
    return Table(rows, summary)


def cold_and_warm(command: Sequence[object], environment: dict[str, str]) -> Row:
    """The warm time is the best of up to three runs; slow ones are steady enough with fewer."""
    with empty_cache() as cache:
        cold = time_command(command, environment | cache).seconds
        warm: list[float] = []
        while len(warm) < 3 and sum(warm) < 4:
            warm.append(time_command(command, environment | cache).seconds)
    return {"cold_s": cold, "warm_s": min(warm)}
