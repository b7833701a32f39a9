"""Seeded random specs that mix every kind of operator, and stay well-conditioned."""

import random
from math import prod

import numpy as np

SIZES = [1, 2, 2, 3, 3, 4, 6, 16, 33]
MOST_ELEMENTS = 6000


class RandomGraph:
    """Each step is a method that adds layers on top of a tensor, or does nothing if it does not apply."""

    def __init__(self, seed, dtype="float64", steps=12, sizes=SIZES):
        self.random, self.sizes = random.Random(seed), sizes
        self.inputs, self.layers, self.shapes, self.used = {}, [], {}, set()
        self.made = [self.given(self.some_shape(self.random.randint(1, 4)))]
        kinds = [self.unary, self.binary, self.reduce, self.transpose] * 2 + [self.binary, self.reshape]
        kinds += [self.broadcast, self.slice, self.concat, self.split, self.matmul, self.einsum]
        kinds += [self.gather, self.normalise, self.choose, self.attend, self.count]
        while len(self.layers) < steps:
            x = self.random.choice(self.made[-2:] if self.random.random() < 0.7 else self.made)
            self.random.choice(kinds)(x, self.shapes[x])
        outputs = [x for x in self.made[1:] if x not in self.used or self.random.random() < 0.15]
        cotangents = {name: self.given(self.shapes[name]) for name in outputs}
        self.spec = {
            "dtype": dtype,
            "inputs": self.inputs,
            "layers": self.layers,
            "outputs": outputs,
            "grad": {"cotangent": cotangents},
        }

    def some_shape(self, rank):
        while prod(shape := self.random.choices(self.sizes, k=rank)) > MOST_ELEMENTS // 4:
            pass
        return shape

    def given(self, shape, **tensor):
        name = f"in{len(self.inputs)}"
        self.inputs[name], self.shapes[name] = {"shape": list(shape), **tensor}, list(shape)
        return name

    def add(self, op, inputs, result, /, reusable=True, **attributes):
        """`result` is the result's shape."""
        if prod(result) > MOST_ELEMENTS or len(result) > 5:
            return None
        name = f"t{len(self.layers)}"
        self.layers.append({"name": name, "op": op, "inputs": inputs, **attributes})
        self.shapes[name] = list(result)
        self.used.update(inputs)
        self.made += [name] * reusable
        return name

    def any_of(self, shape):
        """An earlier tensor of that shape, or a new input."""
        earlier = [x for x in self.made if self.shapes[x] == list(shape)]
        return self.random.choice(earlier) if earlier and self.random.random() < 0.7 else self.given(shape)

    def axis(self, shape):
        return self.random.randrange(len(shape))

    def thinned(self, shape):
        return [1 if self.random.random() < 0.3 else size for size in shape]

    def unary(self, x, shape):
        ops = ["neg", "tanh", "sin", "sigmoid", "identity", "erf", "gelu", "bessel_i0e", "ones_like", "atan"]
        self.add(self.random.choice(ops), [x], shape)

    def binary(self, x, shape):
        op, start = self.random.choice(["add", "sub", "mul"]), self.random.randint(0, len(shape))
        if self.random.random() < 0.3:
            other = self.any_of(self.thinned(shape[start : self.random.randint(start, len(shape))]))
            self.add(op, self.random.sample([x, other], 2), shape, axis=start)
            return
        other = self.random.choice([*self.made, self.any_of(self.thinned(shape[start:])), 0.5])
        pairs = zip(reversed(shape), reversed(self.shapes.get(other, [])), strict=False)
        if all(a == b or 1 in (a, b) for a, b in pairs):
            result = np.broadcast_shapes(shape, self.shapes.get(other, []))
            self.add(op, self.random.sample([x, other], 2), result)

    def reduce(self, x, shape):
        axes = self.random.sample(range(len(shape)), self.random.randint(0, len(shape)))
        op, keep = self.random.choice(["sum", "mean"]), self.random.random() < 0.6
        # Only an input has no ties that rounding could break.
        if x in self.inputs and all(shape):
            op = self.random.choice([op, "max", "min"])
        result = [1 if i in axes else size for i, size in enumerate(shape) if keep or i not in axes]
        self.add(op, [x], result, axis=axes, keep_dims=keep)

    def transpose(self, x, shape):
        perm = self.random.sample(range(len(shape)), len(shape))
        self.add("transpose", [x], [shape[i] for i in perm], perm=perm)

    def reshape(self, x, shape):
        left, result = prod(shape), []
        for _ in range(self.random.randint(0, 3)):
            result.append(self.random.choice([n for n in range(1, 34) if left % n == 0]))
            left //= result[-1]
        self.add("reshape", [x], [*result, left], shape=[*result, left])

    def broadcast(self, x, shape):
        result = [self.random.choice(self.sizes) if size == 1 else size for size in [1, *shape]]
        self.add("broadcast_to", [x], result, shape=result)

    def slice(self, x, shape):
        if shape and shape[axis := self.axis(shape)]:
            start = self.random.randrange(shape[axis])
            stop = self.random.randint(start + 1, shape[axis])
            self.add("slice", [x], _with(shape, axis, stop - start), axis=axis, start=start, stop=stop)

    def concat(self, x, shape):
        if shape:
            axis = self.axis(shape)
            lengths = self.random.choices([shape[axis], 1, 2], k=self.random.randint(1, 2))
            pieces = [x, *(self.any_of(_with(shape, axis, length)) for length in lengths)]
            self.random.shuffle(pieces)
            self.add("concat", pieces, _with(shape, axis, shape[axis] + sum(lengths)), axis=axis)

    def split(self, x, shape):
        parts = self.random.choice([2, 3])
        if shape and shape[axis := self.axis(shape)] % parts == 0:
            piece = _with(shape, axis, shape[axis] // parts)
            name = self.add("split", [x], piece, reusable=False, axis=axis, parts=parts)
            self.add("mul", [f"{name}.0", f"{name}.{self.random.randrange(parts)}"], piece)

    def matmul(self, x, shape):
        if shape:
            n, flipped = self.random.choice(self.sizes), self.random.random() < 0.5
            batch = self.thinned(shape[:-2]) if self.random.random() < 0.5 else []
            w = self.any_of(batch + ([n, shape[-1]] if flipped else [shape[-1], n]))
            self.add("matmul", [x, w], [*shape[:-1], n], transpose_b=flipped)

    def einsum(self, x, shape):
        left = "abcde"[: len(shape)]
        sizes = dict(zip(left + "yz", shape + self.some_shape(2), strict=True))
        right = self.random.sample(list(sizes), self.random.randint(0, min(3, len(sizes))))
        letters = sorted({*left, *right})
        result = self.random.sample(letters, self.random.randint(len(letters) // 2, len(letters)))
        other = self.any_of([sizes[f] for f in right])
        equation = f"{left},{''.join(right)}->{''.join(result)}"
        self.add("einsum", [x, other], [sizes[f] for f in result], equation=equation)

    def gather(self, x, shape):
        if shape and (rows := shape[axis := self.axis(shape)]):
            picks = self.some_shape(self.random.randint(0, 2))
            indices = self.given(picks, dtype="int32", init={"uniform": [-rows, rows]})
            self.add("gather", [x, indices], shape[:axis] + picks + shape[axis + 1 :], axis=axis)

    def normalise(self, x, shape):
        if shape and self.random.random() < 0.5:
            self.add(self.random.choice(["softmax", "log_softmax"]), [x], shape, axis=self.axis(shape))
        elif shape:
            self.add("layer_norm", [x, self.any_of(shape[-1:]), self.any_of(shape[-1:])], shape, epsilon=0.1)

    def choose(self, x, shape):
        mask = self.given(self.thinned(shape), dtype="bool")
        self.add("where", [mask, x, self.any_of(self.thinned(shape))], shape)

    def attend(self, x, shape):
        if len(shape) >= 3:
            keys = [*self.thinned(shape[:-2]), self.random.choice([shape[-2], 3]), shape[-1]]
            causal = self.random.random() < 0.5
            self.add("attention", [x, self.any_of(keys), self.any_of(keys)], shape, causal=causal)

    def count(self, x, shape):
        if shape:
            axis = self.axis(shape)
            counter = self.add("iota", [], [shape[axis]], reusable=False, size=shape[axis])
            self.add("sub", [x, counter], shape, axis=axis)


def _with(shape, axis, size):
    return [*shape[:axis], size, *shape[axis + 1 :]]
