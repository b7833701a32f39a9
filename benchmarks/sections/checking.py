"""`shardlab check`, whole process, with an empty cache and then with what that run left."""

from harness import SPECS, TEST_SPECS, Options, empty_cache, time_shardlab
from table import Row, Table

BLOCK = [SPECS / "transformer_block.yaml", "--case", "cpu"]


def measure(options: Options) -> Table:
    core, block = check("tests/specs/core", TEST_SPECS / "core"), check("transformer_block", *BLOCK)
    reference = time_shardlab("grad", *BLOCK, "--mode", "pynative", "--set", "dtype=float64", "--repeat", 3)
    step = reference.report["timing"]["step_s"]["median"]
    summary = {
        "float64_pynative_step_of_the_block_s": step,
        "warm_check_over_that_ratio": block["warm_s"] / step,
    }
    return Table([core, block], summary)


def check(name: str, *arguments: object) -> Row:
    with empty_cache() as cache:
        cold, warm = (time_shardlab("check", *arguments, cache=cache) for _ in range(2))
    statuses = [result["status"] for result in warm.report["results"]]
    counts = {status: statuses.count(status) for status in ("passed", "skipped")}
    return {"specs": name, **counts, "cold_s": cold.seconds, "warm_s": warm.seconds}
