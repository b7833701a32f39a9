"""A tiny GPT-2, from a checkpoint laid out as the published one is, against plain NumPy."""

from collections import Counter

import numpy as np
import pytest
from safetensors.numpy import save_file

from shardlab.engine import check, compile, load, plan

B, T, L, D, H, V, P = 2, 6, 2, 24, 6, 53, 64
TINY = {"dims": dict(zip("BTLDHVP", (B, T, L, D, H, V, P), strict=True))}


def checkpoint_shapes(layers, width, vocabulary, positions):
    shapes = {"wte.weight": (vocabulary, width), "wpe.weight": (positions, width)}
    products = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for name in ["ln_f", *(f"h.{i}.ln_{n}" for i in range(layers) for n in (1, 2))]:
        shapes |= {f"{name}.weight": (width,), f"{name}.bias": (width,)}
    for i in range(layers):
        for name, (rows, columns) in products.items():
            shapes[f"h.{i}.{name}.weight"] = (rows * width, columns * width)
            shapes[f"h.{i}.{name}.bias"] = (columns * width,)
    return shapes


def reference(weights, tokens, labels):
    """The loss and logits. It is analytic in the weights, so a complex step differentiates it exactly."""

    def norm(x, name):
        x = x - x.mean(-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][:T]
    for h in (f"h.{i}" for i in range(L)):
        parts = np.split(linear(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn"), 3, -1)
        q, k, v = (part.reshape(B, T, H, -1).swapaxes(1, 2) for part in parts)
        scores = np.tril(np.exp(q @ k.mT / np.sqrt(D // H)))
        mixed = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(B, T, D)
        x = x + linear(mixed, f"{h}.attn.c_proj")
        y = linear(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")
        x = x + linear(y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))), f"{h}.mlp.c_proj")
    logits = norm(x, "ln_f") @ weights["wte.weight"].T
    counted = logits[labels != -100]
    chosen = counted[np.arange(len(counted)), labels[labels != -100]]
    return (np.log(np.exp(counted).sum(-1)) - chosen).mean(), logits


@pytest.mark.parametrize(
    ("mode", "dp", "tp"), [("graph", 1, 1), ("graph", 2, 2), ("pynative", 1, 5), ("pynative", 1, 7)]
)
def test_outputs_and_every_gradient_match_numpy(mode, dp, tp, tmp_path):
    rng = np.random.default_rng(0)
    shapes = checkpoint_shapes(L, D, V, P)
    stored = {name: rng.normal(0, 0.4, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(stored | {"h.0.attn.bias": np.tri(P, dtype=np.float32)}, tmp_path / "model.safetensors")
    tokens, labels = rng.integers(0, V, (2, B, T), np.int32)
    labels[0, -2:] = -100

    overrides = {"context.mode": mode, "context.mesh": {"dp": dp, "tp": tp}}
    program = compile(load("gpt2", None, TINY | overrides), grad=True)
    program.load({"tokens": tokens, "labels": labels}, [tmp_path / "model.safetensors"])
    results = program.run()

    weights = {name: x.astype(np.float64) for name, x in stored.items()}
    loss, logits = reference(weights, tokens, labels)
    np.testing.assert_allclose(results.outputs["loss"], loss, rtol=1e-5)
    np.testing.assert_allclose(results.outputs["logits"], logits, atol=1e-4)
    assert results.grads.keys() == weights.keys()
    for name, weight in weights.items():
        direction = rng.normal(size=weight.shape)
        slope = reference(weights | {name: weight + 1e-20j * direction}, tokens, labels)[0].imag / 1e-20
        terms = results.grads[name].reshape(weight.shape) * direction
        assert abs(terms.sum() - slope) < 1e-4 * np.linalg.norm(terms), name


def test_it_passes_its_checks():
    report = check(load("gpt2", None, TINY | {"context.mesh.tp": 4}))
    assert [verdict.status for verdict in report.verdicts] == ["passed", "passed", "passed", "skipped"]


def test_the_params_are_those_of_gpt2_small():
    tensors = plan(load("gpt2"), grad=False).tensors
    sizes = {name: np.prod(x.shape) for name, x in tensors.items() if x.role == "param"}
    assert sizes == {name: np.prod(shape) for name, shape in checkpoint_shapes(12, 768, 50257, 1024).items()}
    assert sum(sizes.values()) == 124_439_808


@pytest.mark.parametrize("tp", [4, 5])
def test_the_plan_is_megatrons(tp):
    """Two sums in each block each way, one for each use of the vocabulary, and the loss's row statistics."""
    collectives = plan(load("gpt2", None, {"context.mesh.tp": tp, "dims.L": 3})).collectives
    assert {x.kind for x in collectives} == {"all_reduce"}
    counts = Counter((x.backward, x.layer == "loss") for x in collectives)
    assert counts == {(False, False): 2 * 3 + 1, (False, True): 3, (True, False): 2 * 3 + 1}
    assert len({x.bytes for x in collectives if x.layer != "loss"}) == 1
