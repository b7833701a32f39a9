"""The benchmark specs in JAX."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from race import Arrays, Step

Tensors = dict[str, Array]
Network = Callable[[Tensors], Array]


def product(p: Tensors) -> Array:
    return p["x"] * p["y"]


def small_chain(p: Tensors) -> Array:
    return jax.lax.erf(p["x"] @ p["y"]) @ p["b"]


def special_functions(p: Tensors) -> Array:
    x = p["x"]
    return jax.lax.erf(x) * jnp.sin(x) + jnp.log1p(jnp.abs(x)) * jnp.tanh(x)


def layer_norm(x: Array, gamma: Array, beta: Array) -> Array:
    return (jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-5) * gamma + beta).astype(x.dtype)


def norm_softmax(p: Tensors) -> Array:
    normed = layer_norm(p["x"], p["gamma"], p["beta"])
    return jax.nn.softmax(normed.astype(jnp.float32)).astype(normed.dtype)


def mlp(p: Tensors) -> Array:
    return jax.nn.gelu(p["x"] @ p["w1"] + p["b1"], approximate=True) @ p["w2"] + p["b2"]


def transformer_block(
    p: Tensors, heads: int = 12, cudnn: bool = False, pin: Callable[[Array], Array] = lambda x: x
) -> Array:
    x = p["x"]
    normed = pin(layer_norm(x, p["ln1.gamma"], p["ln1.beta"]))
    q, k, v = ((normed @ p[w]).reshape(*x.shape[:2], heads, -1) for w in ("wq", "wk", "wv"))
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn" if cudnn else None)
    mid = pin(x + (mixed.reshape(x.shape) @ p["wo"] + p["bo"]))
    return pin(mid + mlp({**p, "x": pin(layer_norm(mid, p["ln2.gamma"], p["ln2.beta"]))}))


NETWORKS: dict[str, Network] = {
    **dict.fromkeys(["row_scale", "middle_broadcast", "outer_product"], product),
    **{
        each.__name__: each for each in (small_chain, special_functions, norm_softmax, mlp, transformer_block)
    },
}


def jitted(network: str, arrays: Arrays, device: str) -> Step:
    single = arrays["g"].dtype == np.float32
    jax.config.update("jax_default_matmul_precision", "highest" if single and device == "gpu" else None)
    function = NETWORKS[network]
    if function is transformer_block:
        function = partial(transformer_block, cudnn=device == "gpu" and not single)
    leaves = jax.device_put(arrays, jax.devices(device)[0])
    cotangent = leaves.pop("g")
    return as_step(jax.jit(partial(differentiate, function)), leaves, cotangent)


def differentiate(network: Network, leaves: Tensors, cotangent: Array) -> tuple[Array, Tensors]:
    out, pull_back = jax.vjp(network, leaves)
    return out, pull_back(cotangent)[0]


def as_step(compute: Callable[..., tuple[Array, Tensors]], leaves: Tensors, cotangent: Array) -> Step:
    def results() -> Arrays:
        out, grads = jax.device_get(compute(leaves, cotangent))
        return {"out": out} | {f"grad.{name}": grad for name, grad in grads.items()}

    return Step(lambda: jax.block_until_ready(compute(leaves, cotangent)), results)
