"""The sharded specs in JAX on eight host devices, pinned where the specs pin them."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from hlo import collective_bytes
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from race import Arrays, Step

from contenders.with_jax import Network, Tensors, as_step, differentiate, transformer_block

Axes = str | tuple[str, ...] | None
Placed = tuple[Callable, Tensors, Array]
"""A jitted step, its inputs and its cotangent."""

ALL = ("a", "b", "c")
MESH = Mesh(np.reshape(jax.devices(), (2, 2, 2)), ALL)


def cut(*layout: Axes) -> NamedSharding:
    return NamedSharding(MESH, PartitionSpec(*layout))


def pin(x: Array, *layout: Axes) -> Array:
    return jax.lax.with_sharding_constraint(x, cut(*layout))


def matmul_exp(arrays: Arrays) -> Placed:
    def network(p: Tensors) -> Array:
        act = jnp.exp(pin(p["x"] @ p["w1"], ("a", "b"), "c"))
        return pin(act, "a", "b") @ p["w2"]

    ones = np.ones((len(arrays["x"]), arrays["w2"].shape[1]), np.float32)
    layouts = {"x": cut("a", "b"), "w1": cut("b", "c"), "w2": cut("b", "c"), "g": cut("a", "c")}
    return _place(network, {**arrays, "g": ones}, layouts)


def data_parallel(arrays: Arrays) -> Placed:
    labels = arrays.pop("labels")

    def network(p: Tensors) -> Array:
        scores = jax.nn.log_softmax(jax.nn.relu(p["x"] @ p["w1"]) @ p["w2"])
        return -(scores * pin(jax.nn.one_hot(labels, scores.shape[1]), ALL)).sum(axis=1).mean()

    return _place(network, {**arrays, "g": np.ones((), np.float32)}, {"x": cut(ALL)})


def tensor_parallel_block(arrays: Arrays) -> Placed:
    columns, rows = cut(None, ALL), cut(ALL)
    layouts = dict.fromkeys(["wq", "wk", "wv", "w1"], columns) | dict.fromkeys(["wo", "w2", "b1"], rows)
    return _place(partial(transformer_block, heads=MESH.size, pin=pin), arrays, layouts)


def _place(network: Network, arrays: Arrays, layouts: dict[str, NamedSharding]) -> Placed:
    """Gradients are delivered where their inputs live, and the output where its cotangent does."""
    places = {name: layouts.get(name, cut()) for name in arrays}
    leaves = jax.device_put(arrays, places)
    step = jax.jit(partial(differentiate, network), out_shardings=(places.pop("g"), places))
    cotangent = leaves.pop("g")
    return step, leaves, cotangent


NETWORKS = {each.__name__: each for each in (matmul_exp, data_parallel, tensor_parallel_block)}


def step(network: str, arrays: Arrays) -> Step:
    return as_step(*NETWORKS[network](arrays))


def step_bytes(network: str, arrays: Arrays) -> int:
    jitted, *arguments = NETWORKS[network](arrays)
    return collective_bytes(jitted.lower(*arguments).compile().as_text())


def reshard_bytes(shape: list[int], before: list[list[str]], after: list[list[str]]) -> int:
    source, target = (cut(*(tuple(axes) or None for axes in layout)) for layout in (before, after))
    move = jax.jit(lambda x: x, in_shardings=source, out_shardings=target)
    return collective_bytes(move.lower(jax.ShapeDtypeStruct(shape, np.float32)).compile().as_text())
