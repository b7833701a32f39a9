"""`auto_parallel`, and plans written back as pins."""

import json
import random
from itertools import product
from pathlib import Path

import pytest
from sharded_networks import random_network
from specs import spec_from

from shardlab.engine import ShardlabError, load, plan
from shardlab.engine.saving import write_plan
from shardlab.schema.source import Override, read

SHARDING = Path(__file__).parents[1] / "specs" / "sharding"
LARGE_BATCH = {"B": 512, "T": 512, "D": 512, "H": 8}
LARGE_WEIGHTS = {"B": 2, "T": 128, "D": 8192, "H": 64}


def block(name, dims, **context):
    overrides = {"dims": dims} | {f"context.{key}": value for key, value in context.items()}
    return plan(load(SHARDING / f"{name}.yaml", overrides=overrides))


@pytest.mark.parametrize("dims", [LARGE_BATCH, LARGE_WEIGHTS])
def test_no_slower_than_data_or_tensor_parallel(dims):
    rivals = (
        block("auto_block", dims, parallel_mode="data_parallel"),
        block("tensor_parallel_block", dims, mesh={"tp": 8}),
    )
    assert block("auto_block", dims).predicted_step_s <= min(each.predicted_step_s for each in rivals) * (
        1 + 1e-9
    )


def test_fits_a_limit_that_data_parallel_misses():
    dims = {"B": 8, "T": 16, "D": 512, "H": 8}
    limit = block("auto_block", dims, parallel_mode="data_parallel").peak_bytes // 4
    assert block("auto_block", dims, memory_limit=limit).peak_bytes <= limit


def test_an_impossible_limit_is_an_error():
    with pytest.raises(ShardlabError, match="no plan was found that fits 100 bytes"):
        plan(
            load(
                "matmul_exp",
                overrides={"context.parallel_mode": "auto_parallel", "context.memory_limit": 100},
            )
        )


def chain(rng, mesh):
    m, k, n, o = (rng.choice([8, 96, 1024, 8192]) for _ in range(4))
    return {
        "context": {"mesh": mesh, "machine": {"flops": 1e13}},
        "inputs": {"x": {"shape": [m, k], "layout": rng.choice([["a", None], [None, "a"], [None, None]])}},
        "params": {"v": {"shape": [k, n]}, "w": {"shape": [n, o]}},
        "layers": [
            {"name": "h", "op": "matmul", "inputs": ["x", "v"]},
            {"name": "act", "op": rng.choice(["relu", "softmax", "neg"])},
            {"name": "out", "op": "matmul", "inputs": ["act", "w"]},
        ],
    }


def strategies(mesh, *operands):
    """Every way to deal the axes to an einsum's letters."""
    letters = sorted(set("".join(operands)))
    for owners in product([None, *letters], repeat=len(mesh)):
        yield [[[a for a, o in zip(mesh, owners, strict=True) if o == x] for x in term] for term in operands]


def exhaustive(document):
    mesh = document["context"]["mesh"]
    choices = product(strategies(mesh, "mk", "kn"), strategies(mesh, "mn"), strategies(mesh, "mk", "kn"))
    pins = (
        {name: {"strategy": s} for name, s in zip(("h", "act", "out"), each, strict=True)} for each in choices
    )
    return min(plan(spec_from({**document, "pins": each})).predicted_step_s for each in pins)


def searched(document):
    context = {**document["context"], "parallel_mode": "auto_parallel"}
    return plan(spec_from({**document, "context": context})).predicted_step_s


@pytest.mark.parametrize("seed", range(5))
def test_matches_exhaustive_search(seed):
    document = chain(random.Random(seed), {"a": 3 + seed % 2})
    assert searched(document) == pytest.approx(exhaustive(document), rel=1e-9)


def rewritten(path, flags, folder):
    source = read(path)
    before = plan(source.resolve(flags))
    write_plan(source, flags, None, before, folder / "plan.yaml")
    after = plan(spec := load(folder / "plan.yaml"))
    assert spec.context.parallel_mode == "semi_auto_parallel"
    assert (after.comm_bytes, after.peak_bytes) == (before.comm_bytes, before.peak_bytes)
    assert after.predicted_step_s == pytest.approx(before.predicted_step_s)
    return spec


def test_the_written_spec_gives_the_same_plan_and_keeps_comments(tmp_path):
    (tmp_path / "mine.yaml").write_text("# Keep me.\n" + (SHARDING / "auto_block.yaml").read_text())
    spec = rewritten(tmp_path / "mine.yaml", [Override("dims", LARGE_WEIGHTS, "test")], tmp_path)
    assert spec.context.mesh and "fed" in spec.pins
    assert (tmp_path / "plan.yaml").read_text().startswith("# Keep me.\n")


@pytest.mark.parametrize("mode", ["stand_alone", "data_parallel", "semi_auto_parallel"])
@pytest.mark.parametrize("seed", [0, 1, 2005, 2010])
def test_any_plan_can_be_written(tmp_path, mode, seed):
    (tmp_path / "mine.yaml").write_text(json.dumps(random_network(seed)))
    rewritten(tmp_path / "mine.yaml", [Override("context.parallel_mode", mode, "test")], tmp_path)
