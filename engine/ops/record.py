"""The record that says everything about an operator, and the table of all of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from math import prod
from typing import Any, Literal

from shardlab.engine.graph import Labels, Linearity, Node, Shape, never
from shardlab.engine.network import Value
from shardlab.schema.dtypes import DType, Kind, number_kind, promote
from shardlab.schema.errors import ShardlabError
from shardlab.schema.spelling import canonical


@dataclass(frozen=True, eq=False)
class Space:
    """A layer's index space: its factors, and which of them each tensor's dimensions run over.

    A matmul is `[m, k], [k, n] -> [m, n]`. A layer is sharded by cutting factors, so this is all that
    sharding knows of an operator.
    """

    sizes: Mapping[str, int]
    """In the order of the device matrix."""
    operands: tuple[Labels, ...]
    results: tuple[Labels, ...]
    summed: tuple[str, ...] = ()
    """Factors whose cuts leave the result pending."""
    statistics: tuple[str, ...] = ()
    """Factors whose cuts make the layer exchange statistics, such as a row's maximum."""
    whole: tuple[str, ...] = ()
    """Factors that cannot be cut."""
    tie: tuple[tuple[str, ...], tuple[str, ...]] | None = None
    """Two row-major numberings of the same elements, such as a reshape's before and after."""

    def shape(self, labels: Labels) -> Shape:
        return tuple(1 if label is None else self.sizes[label] for label in labels)


REQUIRED: Any = object()


@dataclass(frozen=True)
class Attribute:
    name: str
    kind: Literal["integer", "integers", "axes", "number", "flag", "dtype", "text", "choice"]
    summary: str
    default: Any = REQUIRED
    choices: tuple[str, ...] = ()


class Misuse(ShardlabError):
    """An operator's objection to its operands or to one attribute. The tracer adds the place."""

    def __init__(self, message: str, hint: str | None = None, attribute: str | None = None) -> None:
        super().__init__(message, hint=hint)
        self.attribute = attribute


@dataclass(frozen=True)
class Sample:
    """A call for the generic tests. Operands are drawn from `domain`, or are indices below `indices`."""

    shapes: tuple[Shape, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    domain: tuple[float, float] = (-3, 3)
    indices: Mapping[int, int] = field(default_factory=dict)


Typing = tuple[tuple[DType, ...], DType]
"""The dtypes that the operands are converted to, and the result's."""


def common_dtype(operands: Sequence[Value]) -> DType:
    """A bare number takes the tensors' dtype, unless its kind is higher."""
    dtype = reduce(promote, (x.dtype for x in operands if x.number is None), DType.BOOL)
    kind = max((number_kind(x.number) for x in operands if x.number is not None), default=Kind.BOOL)
    if kind <= dtype.kind:
        return dtype
    return promote(dtype, (DType.INT32, DType.FLOAT32, DType.COMPLEX64)[kind - 1])


def promoted(operands: Sequence[Value], **attributes: Any) -> Typing:
    dtype = common_dtype(operands)
    return (dtype,) * len(operands), dtype


def real_valued(operands: Sequence[Value], **attributes: Any) -> Typing:
    dtype = common_dtype(operands)
    dtype = dtype if dtype.inexact else DType.FLOAT32
    return (dtype,) * len(operands), dtype


@dataclass(frozen=True, eq=False)
class Operator:
    """Everything about one operator. Making the record lists it."""

    name: str
    family: str
    summary: str
    operands: str
    """Their names, as the reference shows them. `b?` may be left out; `xs...` is one or more."""
    space: Callable[..., Space]
    """(*shapes, **attributes) -> the index space."""
    build: Callable[..., Node | Sequence[Node]]
    """(scope, *operands, **attributes) -> the results, in primitives."""
    dtypes: Callable[..., Typing] = promoted
    attributes: tuple[Attribute, ...] = ()
    aliases: tuple[str, ...] = ()
    complex: bool = False
    """Whether it takes complex operands."""
    widens: bool = True
    """Whether float16 and bfloat16 operands reach `build` as float32."""
    linear: Linearity = never
    free: bool = False
    """Whether it only renames elements, at no cost."""
    gives_tuple: bool = False
    flops: Callable[[Mapping[str, int]], int] | None = None
    """From its factors' sizes; by default one for each element."""
    on_numbers: Callable[..., Sequence[Any]] | None = None
    """For an operator that gives a number from numbers: how Python would convert them first."""
    samples: tuple[Sample, ...] = ()
    listed: bool = True
    """False for the few that only the tracer makes."""

    def __post_init__(self) -> None:
        if self.listed:
            OPERATORS[self.name] = self
            SPELLINGS.update({canonical(name): self for name in (self.name, *self.aliases)})

    @property
    def arity(self) -> tuple[int, float]:
        names = self.operands.split()
        least = sum(not name.endswith("?") for name in names)
        return least, float("inf") if self.operands.endswith("...") else len(names)


OPERATORS: dict[str, Operator] = {}
SPELLINGS: dict[str, Operator] = {}


def label_dims(shape: Shape, prefix: str = "d") -> dict[str, int]:
    """A factor for each dimension."""
    return {f"{prefix}{i}": size for i, size in enumerate(shape)}


def same_space(shape: Shape, **attributes: Any) -> Space:
    sizes = label_dims(shape)
    return Space(sizes, (tuple(sizes),), (tuple(sizes),))


def broadcast(shapes: Sequence[Shape], starts: Sequence[int] = ()) -> tuple[dict[str, int], list[Labels]]:
    """The factors of shapes broadcast together, and each one's labels. By default their ends align."""
    rank = max(map(len, shapes))
    starts = starts or [rank - len(shape) for shape in shapes]
    result = [1] * rank
    for shape, start in zip(shapes, starts, strict=True):
        for i, size in enumerate(shape, start):
            if size != 1 and result[i] not in (1, size):
                listed = " and ".join(str(list(each)) for each in shapes)
                raise Misuse(
                    f"shapes {listed} do not broadcast: {result[i]} meets {size}",
                    "sizes that meet must be equal, or one of them 1",
                )
            result[i] = result[i] if size == 1 else size
    labels = [
        tuple(f"d{i}" if size == result[i] else None for i, size in enumerate(shape, start))
        for shape, start in zip(shapes, starts, strict=True)
    ]
    return label_dims(tuple(result)), labels


def find_axis(axis: int, shape: Shape, attribute: str = "axis") -> int:
    if not -len(shape) <= axis < len(shape):
        raise Misuse(f"axis {axis} is outside a tensor of rank {len(shape)}, {list(shape)}", None, attribute)
    return axis % len(shape)


def multiply_adds(sizes: Mapping[str, int]) -> int:
    return 2 * prod(sizes.values())
