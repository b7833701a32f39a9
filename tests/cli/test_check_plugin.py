import subprocess
import sys
from pathlib import Path

import pytest

SPEC = """\
context: {mode: pynative}
inputs: {x: {value: [1, 2]}}
layers: [{name: out, op: neg}]
expect: {outputs: {out: [-1, -2]}}
cases: {right: {}, wrong: {layers.out.op: abs}}
matrix: {dtype: [int32]}
"""


@pytest.fixture
def run_pytest(tmp_path):
    (tmp_path / "specs").mkdir()
    (tmp_path / "specs/neg.yaml").write_text(SPEC)
    (tmp_path / "specs/bad.yaml").write_text("layers: [")
    (tmp_path / "other.yaml").write_text("not: a spec")
    (tmp_path / "test_plain.py").write_text(
        "import sys\ndef test_light():\n    assert 'shardlab.engine' not in sys.modules\n"
    )

    def run(*arguments, ini=""):
        (tmp_path / "pytest.ini").write_text(f"[pytest]\n{ini}")
        command = [Path(sys.executable).with_name("pytest"), "-q", "-p", "no:cacheprovider", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120).stdout

    return run


def test_unasked_it_collects_and_imports_nothing(run_pytest):
    assert run_pytest().splitlines()[-1].startswith("1 passed")


def test_each_combination_is_a_test(run_pytest):
    printed = run_pytest("--shardlab", "specs", "-k", "not light")
    assert "2 failed, 1 passed" in printed
    assert "FAILED specs/neg.yaml::wrong-int32" in printed and "FAILED specs/bad.yaml::bad" in printed
    assert "expect failed: out is not as expected" in printed


def test_configured_folders_join_the_test_paths(run_pytest):
    ini = "testpaths = test_plain.py\nshardlab_specs = specs"
    assert "4 tests collected" in run_pytest("--collect-only", ini=ini)
    assert "1 test collected" in run_pytest("--collect-only", "specs/neg.yaml::right-int32", ini=ini)
    assert "1 test collected" in run_pytest("--collect-only", "test_plain.py", ini=ini)
