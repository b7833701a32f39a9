"""What a short run leaves out, to start soon."""

import subprocess
import sys


def test_a_float32_run_imports_no_slow_library(tmp_path):
    code = (
        "import sys; from shardlab.engine import compile, load;"
        "compile(load('matmul_exp'), grad=True).run();"
        "print(sorted({'ml_dtypes', 'scipy', 'rich', 'mpi4py', 'cupy'} & set(sys.modules)))"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert done.stdout == "[]\n"
