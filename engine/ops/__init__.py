"""The operators: one record each. Importing a module lists its operators."""

from shardlab.engine.ops import arithmetic, attention, normalising, products, reductions, shapes, unary
from shardlab.engine.ops.record import OPERATORS, SPELLINGS

__all__ = [
    "OPERATORS",
    "SPELLINGS",
    "arithmetic",
    "attention",
    "normalising",
    "products",
    "reductions",
    "shapes",
    "unary",
]
