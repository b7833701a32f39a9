"""Operators against NumPy's formulas and literal values, in both modes."""

from math import inf, nan

import numpy as np
import pytest
from interpreted import Interpreter
from operator_calls import Calls, draw
from scipy import special
from specs import assert_alike

from shardlab.schema.dtypes import DType


def tensor(values, dtype="float64"):
    return np.array(values, DType(dtype).numpy)


def drawn(*shapes):
    return [draw(shape, DType.FLOAT64, seed=i) for i, shape in enumerate(shapes)]


def attention(q, k, v):
    k, v = (np.repeat(x, len(q) // len(k), axis=0) for x in (k, v))
    scores = np.where(np.tri(q.shape[1], k.shape[1]), q @ k.mT / np.sqrt(q.shape[2]), -inf)
    return special.softmax(scores, -1) @ v


def standardised(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


FORMULAS = [
    *(
        (name, {}, drawn((4, 5), (5,)), getattr(np, name))
        for name in [
            "add",
            "mod",
            "atan2",
            "maximum",
            "minimum",
            "less",
            "less_equal",
            "greater",
            "greater_equal",
        ]
    ),
    *(
        ("matmul", {}, drawn(*shapes), np.matmul)
        for shapes in [((3,), (3,)), ((3,), (2, 3, 4)), ((2, 1, 4, 3), (5, 3, 2)), ((2, 0), (0, 3))]
    ),
    *(
        ("einsum", {"equation": equation}, drawn(*shapes), lambda *xs, e=equation: np.einsum(e, *xs))
        for equation, *shapes in [
            ("ii->", (3, 3)),
            ("iij,jkk->ki", (2, 2, 3), (3, 4, 4)),
            ("...ij, ...jk -> ...ik", (2, 1, 3, 4), (5, 4, 2)),
            ("ij,jk->ik", (2, 1), (3, 4)),
            (",i->i", (), (3,)),
        ]
    ),
    *(
        ("slice", {"start": start, "stop": stop}, drawn((5,)), lambda x, s=start, e=stop: x[s:e])
        for start, stop in [(-2, None), (1, 99), (99, 99), (3, 1), (-(2**63), 2**63 - 1)]
    ),
    ("matmul", {"transpose_a": True}, drawn((3, 2), (3, 4)), lambda a, b: a.T @ b),
    ("dense", {}, drawn((2, 4, 3), (3, 5), (4, 1)), lambda x, w, b: x @ w + b),
    ("sum", {"axis": []}, drawn((2, 3)), lambda x: x),
    ("sum", {"axis": 1}, drawn((2, 0)), lambda x: np.zeros(2)),
    ("mean", {"axis": [0, -1], "keep_dims": True}, drawn((2, 3, 4)), lambda x: x.mean((0, 2), keepdims=True)),
    ("min", {}, drawn((2, 3)), np.min),
    ("argmin", {}, drawn((4, 3)), np.argmin),
    ("transpose", {"perm": [1, -1, 0]}, drawn((2, 3, 4)), lambda x: x.transpose(1, 2, 0)),
    ("reshape", {"shape": [-1, 2]}, drawn((4, 3)), lambda x: x.reshape(6, 2)),
    ("broadcast_to", {"shape": [2, 3, 4]}, drawn((3, 1)), lambda x: np.broadcast_to(x, (2, 3, 4))),
    ("concat", {"axis": -1}, drawn((2, 1), (2, 0), (2, 3)), lambda *xs: np.hstack(xs)),
    ("gather", {"axis": 1}, [*drawn((2, 3)), tensor([[0, -3], [2, -1]], "int8")], lambda x, i: x[:, i]),
    ("gather", {}, [*drawn((2, 3)), -1], lambda x, i: x[i]),
    ("log_softmax", {"axis": 0}, drawn((3, 4)), lambda x: special.log_softmax(x, 0)),
    ("layer_norm", {}, drawn((3, 4), (4,), (4,)), lambda x, gamma, beta: standardised(x) * gamma + beta),
    ("rms_norm", {}, drawn((4,), (4,)), lambda x, gamma: x / np.sqrt(np.mean(x * x) + 1e-6) * gamma),
    ("attention", {"causal": True}, drawn((4, 3, 2), (2, 5, 2), (2, 5, 6)), attention),
    ("attention", {"causal": True}, drawn((2, 5, 2), (1, 3, 2), (1, 3, 2)), attention),
    (
        "cross_entropy",
        {},
        [*drawn((3, 4)), tensor([1, -100, 3], "int32")],
        lambda x, labels: -special.log_softmax(x, 1)[[0, 2], [1, 3]].mean(),
    ),
]

TOPS, BOTTOMS = tensor([-7, 7, 5, -128], "int8"), tensor([2, -2, 0, -1], "int8")
LITERALS = [
    ("real_div", {}, [TOPS, BOTTOMS], tensor([-3, -3, 0, -128], "int8")),
    ("floor_div", {}, [TOPS, BOTTOMS], tensor([-4, -4, 0, -128], "int8")),
    ("mod", {}, [TOPS, BOTTOMS], tensor([1, -1, 0, 0], "int8")),
    ("div", {}, [TOPS, BOTTOMS], tensor([-3.5, -3.5, inf, 128], "float32")),
    ("mul", {}, [TOPS, 20], tensor([116, -116, 100, 0], "int8")),
    ("pow", {}, [BOTTOMS, -1], tensor([0, 0, 0, -1], "int8")),
    ("sum", {}, [TOPS], tensor(-123, "int64")),
    ("round", {}, [tensor([0.5, 1.5, -2.5])], tensor([0, 2, -2])),
    ("sign", {}, [tensor([nan, -2, 0])], tensor([nan, -1, 0])),
    ("relu", {}, [tensor([nan, -2, 3])], tensor([nan, 0, 3])),
    ("max", {"axis": 1}, [tensor([[1, nan], [-inf, 2]])], tensor([nan, 2])),
    ("argmax", {"axis": 1}, [tensor([[1, 3, 3], [9, nan, nan]])], tensor([1, 1], "int64")),
    ("softmax", {}, [tensor([[0, -inf, 0], [1e4, 0, -1e4]])], tensor([[0.5, 0, 0.5], [1, 0, 0]])),
    ("cast", {"dtype": "uint8"}, [tensor([nan, -3, 2.9, 300, inf])], tensor([0, 0, 2, 255, 255], "uint8")),
    ("cast", {"dtype": "int64"}, [tensor([1e19, -1e19])], tensor([2**63 - 1, -(2**63)], "int64")),
    ("cast", {"dtype": "bool"}, [tensor([0, 1j], "complex64")], tensor([False, True], "bool")),
    ("sum", {}, [tensor([1] * 4000, "bfloat16")], tensor(4000, "bfloat16")),
    ("iota", {"size": 3}, [], tensor([0, 1, 2], "int32")),
]

PROMOTIONS = [
    ("int64", "float16", "float16"),
    ("float16", "bfloat16", "float32"),
    ("float64", "complex64", "complex128"),
    ("uint8", "int8", "int16"),
    ("bool", "uint8", "uint8"),
    ("bfloat16", 2.5, "bfloat16"),
    ("int8", 2, "int8"),
    ("bool", 2, "int32"),
    ("int64", 2.5, "float32"),
    ("float16", "1j", "complex64"),
]

KINKS = [
    ("abs", [[0, -2]], [[0, -1]]),
    ("relu", [[0, 2]], [[0, 1]]),
    ("floor", [[0.5, 2]], [[0, 0]]),
    ("stop_gradient", [[1, 2]], [[0, 0]]),
    ("max", [[3, 1, 3]], [[0.5, 0, 0.5]]),
    ("maximum", [[1, 2], [1, 0]], [[0.5, 1], [0.5, 0]]),
    ("pow", [[0, 0, 1], [0, 2, 0]], [[0, 0, 0], [0, 0, 0]]),
    ("atan2", [[0], [0]], [[0], [0]]),
    ("bessel_i1e", [[0]], [[0.5]]),
]


def assert_in_both_modes(calls, expected):
    for device in (None, Interpreter()):
        found = calls.run(device)
        assert_alike({name: found[name] for name in expected}, expected, 1e-12)


@pytest.mark.parametrize(("op", "attributes", "operands", "formula"), FORMULAS)
def test_formula(op, attributes, operands, formula):
    assert_in_both_modes(Calls().add("y", op, operands, **attributes), {"y": np.asarray(formula(*operands))})


@pytest.mark.parametrize(("op", "attributes", "operands", "expected"), LITERALS)
def test_literal(op, attributes, operands, expected):
    assert_in_both_modes(Calls().add("y", op, operands, **attributes), {"y": expected})


@pytest.mark.parametrize(("left", "right", "result"), PROMOTIONS)
def test_promotion(left, right, result):
    other = tensor([1], right) if right in [dtype.value for dtype in DType] else right
    found = Calls().add("y", "mul", [tensor([1], left), other]).run()
    assert found["y"].dtype.name == result
    assert all(found[name].dtype.name == left for name in found.keys() & {"grad.y.in0"})


@pytest.mark.parametrize(("op", "operands", "slopes"), KINKS)
def test_slope_at_a_kink(op, operands, slopes):
    expected = {f"grad.y.in{i}": tensor(slope) for i, slope in enumerate(slopes)}
    assert_in_both_modes(Calls().add("y", op, list(map(tensor, operands))), expected)


def test_every_layer_rounds_its_result_even_when_fused():
    calls = Calls().add("more", "add", [tensor([256], "bfloat16"), 1]).add("y", "sub", ["more", 256])
    assert_in_both_modes(calls, {"y": tensor([0], "bfloat16")})
