"""Tells rounding from bugs, layer by layer. docs/checking.md has the method."""

from shardlab.engine.checks.checker import check
from shardlab.engine.checks.verdicts import CHECKS, Report, Verdict

__all__ = ["CHECKS", "Report", "Verdict", "check"]
