"""The CUDA back end with no GPU: its kernels run on the host, or are only compiled."""

import ctypes
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from host_cupy import host_cupy

from shardlab.kernels.cache import Cache, cache_key
from shardlab.kernels.cuda.device import CudaDevice
from shardlab.kernels.cuda.lowering import lower
from shardlab.kernels.cuda.nvrtc import Compiler
from shardlab.kernels.cuda.plan import header_text
from shardlab.kernels.cuda.products import needs_cublas
from shardlab.schema.errors import ShardlabError

HERE = Path(__file__).parent
FLAGS = ["-std=gnu++17", "-fPIC", "-w", "-ffp-contract=off", "-fno-strict-aliasing", "-fcf-protection=none"]
KERNEL_FLAGS = ["-O0", "-fsanitize=alignment"]
_folder = tempfile.TemporaryDirectory(prefix="host-gpu-")
_libraries = {}
"""Function name -> the library that holds it."""


def _library(text, flags):
    text = (HERE / "cuda_shim.h").read_text() + text
    key, disk = cache_key(text, *FLAGS, *flags), Cache()
    path = Path(_folder.name, f"{key}.so")
    if content := disk.get(key):
        path.write_bytes(content)
        return path
    # Linking apart keeps the sanitizer's own library out: the shim handles its reports.
    compile_only = ["g++", *FLAGS, *flags, "-c", "-xc++", "-", "-o", f"{path}.o"]
    for command in (compile_only, ["gcc", "-shared", f"{path}.o", "-o", path, "-l:libstdc++.so.6", "-lm"]):
        result = subprocess.run(command, input=text, text=True, capture_output=True)
        assert result.returncode == 0, result.stderr[:4000]
    disk.put(key, path.read_bytes())
    return path


@cache
def _shim():
    if not shutil.which("g++"):
        pytest.skip("running CUDA kernels on the host needs g++")
    text = header_text("../numbers.h") + (HERE / "cuda_shim.cpp").read_text()
    shim = ctypes.CDLL(_library(text, ["-O2"]), ctypes.RTLD_GLOBAL)
    shim.launch.restype = ctypes.c_char_p
    return shim


def _build(sources):
    parts = [*map(header_text, dict.fromkeys(header for source in sources for header in source.headers))]
    for source in sources:
        name = source.name
        parts += [source.text, f'extern "C" void call_{name}(void **values) {{ call({name}, values); }}']
        parts.append(f'extern "C" const int count_{name} = count_parameters({name});')
    path = _library("\n".join(parts), KERNEL_FLAGS)
    _libraries.update(dict.fromkeys((source.name for source in sources), bytes(path)))


class HostGpu(CudaDevice):
    """CudaDevice on NumPy memory, with the same source, launch geometry, graph and cuBLAS arguments."""

    def __init__(self, memory_bytes=8 * 2**30):
        self.memory_bytes, self.kernels = memory_bytes, []
        """`kernels` lists all that it was asked to build."""
        super().__init__()
        self.xp = np

    def address(self, array):
        return array.ctypes.data

    def build(self, kernels, progress):
        self.kernels += kernels
        super().build(kernels, progress)

    def _open(self, index):
        return host_cupy(_shim(), self.memory_bytes)

    def _compile(self, sources, progress):
        missing = [source for source in sources if source.name not in _libraries]
        parts = min(os.cpu_count(), -(-len(missing) // 8))  # Each part pays for the headers.
        with ThreadPoolExecutor() as pool:
            list(pool.map(_build, (missing[part::parts] for part in range(parts))))
        progress(len(sources), len(sources))
        return [_libraries[source.name] for source in sources]

    def _blas_library(self):
        return self._cupy.cublas


def nvrtc(capability=90):
    try:
        return Compiler(capability)
    except ShardlabError as error:
        pytest.skip(f'{error.message}; pip install ".[nvrtc]" is enough for this test')


def sources_of(kernels):
    plans = [lower(kernel) for kernel in kernels if not needs_cublas(kernel)]
    return list(dict.fromkeys(call.source for plan in plans for call in plan.calls))


def compile_for_sm90(kernels):
    """The cubin of every CUDA function that `kernels` need. Skips the test if NVRTC is not installed."""
    return nvrtc().compile(sources_of(kernels), lambda done, total: None)


def real_gpu():
    try:
        return CudaDevice()
    except ShardlabError as error:
        pytest.skip(error.message)


on_host_and_gpu = pytest.mark.parametrize(
    "open_device",
    [HostGpu, pytest.param(real_gpu, marks=pytest.mark.gpu)],
    ids=["host", "gpu"],
    scope="module",
)
"""Runs a module's tests on the shim, and again on a GPU where there is one."""
