"""Counts the bytes that a compiled XLA program moves, as shardlab counts its own."""

import math
import re

from harness import BenchmarkError

COLLECTIVE = re.compile(r" = (.*?) ((?:ragged-)?all-[a-z-]+|reduce-scatter[a-z-]*|collective-[a-z-]+)\((.*)")


def collective_bytes(hlo: str) -> int:
    """For each collective, the most that any one rank receives."""
    return sum(_received(kind, _size(result), rest) for result, kind, rest in COLLECTIVE.findall(hlo))


def _received(kind: str, result: int, attributes: str) -> int:
    if kind == "collective-permute":
        pairs = re.findall(r"\{(\d+),(\d+)\}", attributes.partition("source_target_pairs=")[2])
        return result if any(source != target for source, target in pairs) else 0
    group = _group_size(attributes.partition("replica_groups=")[2])
    scale = {"all-gather": 1, "all-to-all": 1, "all-reduce": 2, "reduce-scatter": group}
    if kind not in scale:
        raise BenchmarkError(f"no rule counts the bytes of XLA's {kind}")
    return math.ceil(scale[kind] * result * (group - 1) / group)


def _size(types: str) -> int:
    """The bytes of `f32[64,16]{1,0}`, or of a tuple of such."""
    arrays = re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", types)
    return sum(int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape))) for bits, shape in arrays)


def _group_size(groups: str) -> int:
    if listed := re.match(r"\{\{([\d,]+)\}", groups):
        return len(listed[1].split(","))
    if counted := re.match(r"\[\d+,(\d+)\]<=", groups):
        return int(counted[1])
    if named := re.match(r"mesh\[(.*?)\].*?\{(.*?)\}", groups):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", named[1]))
        axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", named[2])
        return math.prod(int(part or sizes[axis]) for axis, part in axes)
    raise BenchmarkError(f"cannot read XLA's replica groups: {groups[:80]}")
