"""Specs for tests, written in place."""

import json
from pathlib import Path

from shardlab.schema.source import Source


def spec_from(written, path="spec.yaml"):
    """A spec from YAML text, or from a mapping of plain values."""
    text = written if isinstance(written, str) else json.dumps(written, indent=1)
    return Source(text, Path(path)).resolve()
