import os
import re
import sys
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest

INVALID = sorted((Path(__file__).parents[1] / "specs" / "invalid").glob("*.yaml"))


@pytest.mark.parametrize("path", INVALID, ids=lambda path: path.stem)
def test_an_invalid_spec_is_refused_with_the_words_on_its_first_line(refusal, spec, path):
    first, rest = path.read_text().split("\n", 1)
    message = refusal("run", spec(f"#\n{rest}"))
    for word in first.partition("holds: ")[2].split(" | "):
        assert word in message


def test_an_error_shows_cause_place_line_caret_and_hint(refusal, spec):
    path = spec("inputs: {x: {shape: [2]}}\nlayers: [{name: 名前, op: exq}]\n")
    assert refusal("run", path).splitlines()[1:] == [
        " --> spec.yaml:2:25",
        "  |",
        "2 | layers: [{name: 名前, op: exq}]",
        "  |                           ^",
        "help: did you mean 'exp'?",
    ]


def test_an_error_names_its_override_and_its_calls(refusal, spec):
    path = spec(
        "inputs: {x: {shape: [2]}}\n"
        "functions: {f: {args: [a], layers: [{name: inner, op: exp}]}}\n"
        "layers: [{name: outer, op: f}]\n"
    )
    message = refusal("run", path, "--set", "functions.f.layers.inner.op=exq")
    assert "came from an override: --set functions.f.layers.inner.op=exq" in message
    assert re.search(r"= in .* at spec.yaml:3:", message)


def test_a_users_text_is_neither_markup_nor_an_escape_sequence(shardlab, refusal, spec):
    path = spec(
        'description: "[bold]b[/bold] :smile: \\e[31m"\n'
        "inputs: {'[/x]': {shape: [2]}}\nlayers: [{name: '[red]y', op: exp}]\n"
    )
    shown = shardlab("grad", path, "--repeat", 1, "--mode", "pynative", "--profile").stdout
    assert "[bold]b[/bold] :smile:" in shown and "[/x]" in shown and "[red]y" in shown
    assert "\x1b" not in shown
    assert "'[/nope]'" in refusal("run", path, "--case", "[/nope]")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "matmul_exq"], "did you mean 'matmul_exp'?"),
        (["run", "missing.yaml"], "cannot read missing.yaml"),
        (["run", "matmul_exp", "--mode", "grph"], "--mode grph"),
        (["run", "matmul_exp", "--set", "dims"], "PATH=VALUE"),
        (["run", "matmul_exp", "--repeat", "0"], "--repeat"),
        (["grad", "matmul_exp", "--wrt", "w3"], "--wrt w3"),
        (["grad", "matmul_exp", "--no-grad", "w3"], "--no-grad w3"),
        (["plan", "matmul_exp", "--draw", "akt"], "did you mean 'act'?"),
        (["plan", "matmul_exp", "--load", "missing.npz"], "no such file"),
        (["ops", "matmull"], "did you mean 'matmul'?"),
    ],
)
def test_bad_usage_is_refused(refusal, arguments, words):
    assert words in refusal(*arguments)


def test_a_missing_gpu_stops_a_run_but_not_a_plan(refusal, report, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert "gpu" in refusal("run", "matmul_exp", "--device", "gpu").lower()
    assert report("plan", "matmul_exp", "--device", "gpu")["backend"] == "cuda"


@pytest.mark.parametrize(
    ("failure", "status", "words"),
    [(MemoryError, 2, "out of memory"), (KeyboardInterrupt, 130, "interrupted")],
)
def test_running_out_of_memory_or_patience_ends_cleanly(shardlab, monkeypatch, failure, status, words):
    def fail(*arguments, **keywords):
        raise failure

    monkeypatch.setattr("shardlab.engine.api.compile", fail)
    result = shardlab("run", "matmul_exp", status=status)
    assert words in result.stderr and result.stdout == ""


def test_a_closed_pipe_ends_quietly(process):
    reader, writer = os.pipe()
    os.close(reader)
    result = process("plan", "matmul_exp", stdout=writer)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_other_alphabets_survive_an_ascii_locale(process, spec):
    path = spec("inputs: {größe: {shape: [2]}}\nlayers: [{op: exp}]\ncases: {élan: {}}\n", "模型.yaml")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = process("plan", path, "--case", "élan", "--draw", "größe", **ascii_only)
    assert result.returncode == 0, result.stderr
    assert "模型" in result.stdout.decode() and "größe" in result.stdout.decode()


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces a cap on address space")
def test_a_cap_on_memory_counts_as_the_machines_limit(shardlab, refusal, spec):
    path = spec("inputs: {x: {shape: [8192, 8192]}}\nlayers: [{op: exp}]\nexpect: {max_comm_bytes: 0}")
    shardlab("plan", path)
    process = psutil.Process()
    limits = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 2**28, limits[1]))
    try:
        assert "this run needs" in refusal("run", path, "--mode", "pynative")
        assert "too large to run here" in shardlab("check", path).stdout
    finally:
        process.rlimit(psutil.RLIMIT_AS, limits)


def test_a_check_that_runs_out_of_memory_is_skipped_and_the_rest_go_on(report, spec, monkeypatch):
    monkeypatch.setattr("shardlab.engine.checks.checker.check_gradients", Mock(side_effect=MemoryError))
    path = spec("inputs: {x: {shape: [2]}}\nlayers: [{op: exp}]\nexpect: {max_comm_bytes: 0}")
    results = report("check", path, "--skip", "reference,sharding")["results"]
    assert {x["check"]: x["status"] for x in results} == {"gradient": "skipped", "expect": "passed"}
