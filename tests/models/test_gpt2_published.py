"""GPT-2 on its published weights, against transformers: `pytest -m gpt2`, with the `bench` extra."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from real_ranks import SHARDLAB, mpiexec, needs_mpi, shardlab_after
from safetensors.numpy import load_file

pytestmark = pytest.mark.gpt2

REPOSITORY = "openai-community/gpt2"
TEXTS = [
    "The river had been rising since dawn, and by noon the lower fields were under a foot of brown water.",
    "To multiply two matrices on many machines, give each one a block and then add up the partial results.",
]
LENGTH = 20

RECORD_PEAK = """
import atexit, os, shutil
atexit.register(lambda: shutil.copyfile("/proc/self/status", f"{os.getpid()}.status"))
"""


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    """The command line, which ends with the file of tokens and labels."""
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
    text = np.array([tokenizer.encode(x)[: LENGTH + 1] for x in TEXTS], np.int32)
    np.savez(batch := tmp_path_factory.mktemp("gpt2") / "batch.npz", tokens=text[:, :-1], labels=text[:, 1:])
    weights = hf_hub_download(REPOSITORY, "model.safetensors")
    flags = ["--set", f"dims.T={LENGTH}", "--save", "out.safetensors", "--load", weights, "--load", batch]
    return ["grad", "gpt2", *flags]


@pytest.fixture(scope="module")
def expected(arguments):
    import torch
    from transformers import GPT2LMHeadModel

    # In float32, PyTorch's own gradients for this text were up to 7e-3 away from these.
    model = GPT2LMHeadModel.from_pretrained(REPOSITORY).eval().double()
    batch = {name: torch.from_numpy(x).long() for name, x in np.load(arguments[-1]).items()}
    logits = model(batch["tokens"]).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())
    loss.backward()
    grads = {f"grad.{name}": x.grad for name, x in model.transformer.named_parameters()}
    return {name: x.detach().numpy() for name, x in ({"loss": loss, "logits": logits} | grads).items()}


def take_results(folder):
    results = load_file(folder / "out.safetensors")
    (folder / "out.safetensors").unlink()
    return results


def assert_matches(found, expected):
    assert found.keys() == expected.keys()
    errors = {
        name: abs(found[name].reshape(x.shape) - x).max() / abs(x).max() for name, x in expected.items()
    }
    print(f"the largest error is {max(errors.values()):.1e} of its tensor's largest element")
    assert not [name for name, error in errors.items() if not error < 1e-3]


@pytest.mark.parametrize("tp", [1, 4, 5])
def test_played_ranks_match_transformers(tp, arguments, expected, tmp_path):
    command = [*SHARDLAB, *arguments, "--set", f"context.mesh.tp={tp}"]
    subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.DEVNULL)
    assert_matches(take_results(tmp_path), expected)


@needs_mpi
def test_real_ranks_match_transformers(arguments, expected, tmp_path):
    command = [*SHARDLAB, *arguments, "--set", "context.mesh={dp: 2, tp: 2}"]
    done = mpiexec((4, *command), folder=tmp_path, timeout=600)
    assert done.returncode == 0, done.stderr
    assert_matches(take_results(tmp_path), expected)


@needs_mpi
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads peak memory from Linux's /proc")
def test_a_rank_needs_under_half_the_memory_of_one_process(arguments, tmp_path):
    peaks = {}
    for tp in (1, 4):
        (folder := tmp_path / str(tp)).mkdir()
        command = [*shardlab_after(RECORD_PEAK), *arguments, "--set", f"context.mesh.tp={tp}"]
        done = mpiexec((tp, *command), folder=folder, timeout=600)
        assert done.returncode == 0, done.stderr
        (folder / "out.safetensors").unlink()
        peaks[tp] = [int(x.read_text().split("VmHWM:")[1].split()[0]) >> 10 for x in folder.glob("*.status")]
    print(f"peak resident MiB, by tp: {peaks}")
    assert len(peaks[4]) == 4 and max(peaks[4]) < peaks[1][0] / 2
