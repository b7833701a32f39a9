"""GPT-2 small on its published weights, B = 1, T = 256, forward + backward. Peak resident memory is
taken in a second process, with warm caches and the default malloc, which gives pages back."""

from pathlib import Path

import numpy as np
from harness import KEEP_PAGES, Options, progress
from huggingface_hub import hf_hub_download
from race import Worker, race
from table import Table

REPOSITORY = "openai-community/gpt2"
DIMS = {"dims.B": 1, "dims.T": 256}
VOCABULARY = 50257


def measure(options: Options) -> Table:
    weights = Path(hf_hub_download(REPOSITORY, "model.safetensors"))
    text = np.random.default_rng(0).integers(0, VOCABULARY, (DIMS["dims.B"], DIMS["dims.T"] + 1), np.int32)
    arrays = {"tokens": text[:, :-1], "labels": text[:, 1:]}
    steps = {
        "torch.compile": ("with_transformers:gpt2", REPOSITORY, arrays),
        "shardlab": ("ours:step", "gpt2", arrays, None, DIMS, [weights]),
    }
    with Worker(KEEP_PAGES) as peer, Worker() as ours:
        workers = {"torch.compile": peer, "shardlab": ours}
        for name, worker in workers.items():
            progress(f"compiling with {name}")
            worker.prepare(*steps[name])
        times = race(workers, rounds=3, seconds=2.5)
    peaks = {}
    for name, step in steps.items():
        progress(f"memory of {name}")
        with Worker() as worker:
            worker.prepare(*step)
            peaks[name] = worker.peak_memory()
    return Table(
        [{"contender": name, "step_s": times[name], "peak_memory_in_bytes": peaks[name]} for name in steps],
        {
            "speedup_ratio": times["torch.compile"] / times["shardlab"],
            "memory_against_the_peer_share": peaks["shardlab"] / peaks["torch.compile"],
        },
    )
