"""Whatever is missing, the error says what to do."""

import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from host_cupy import OutOfMemoryError, StatusError
from host_gpu import nvrtc, on_host_and_gpu, sources_of
from kernel_samples import transfer_sample

from shardlab.kernels.cuda.environment import require_gpu
from shardlab.schema.dtypes import DType
from shardlab.schema.errors import ShardlabError


def pretend(monkeypatch, count, driver_version=13000, context=None):
    runtime = SimpleNamespace(
        getDeviceCount=Mock(side_effect=[count]),
        driverGetVersion=lambda: driver_version,
        free=Mock(side_effect=context),
        CUDARuntimeError=StatusError,
    )
    memory, driver = SimpleNamespace(OutOfMemoryError=OutOfMemoryError), Mock(CUDADriverError=StatusError)
    cupy = SimpleNamespace(cuda=SimpleNamespace(runtime=runtime, Device=Mock(), memory=memory, driver=driver))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    return cupy


def test_no_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ShardlabError, match=r"(?s)CuPy, which is not installed.*\[cuda13\]"):
        require_gpu()


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        ({"count": StatusError(35), "driver_version": 0}, "no NVIDIA driver.*--device cpu"),
        ({"count": StatusError(35), "driver_version": 12040}, "update the driver.*cuda12"),
        ({"count": StatusError(100)}, "finds no GPU.*CUDA_VISIBLE_DEVICES"),
        ({"count": 0}, "finds no GPU"),
        ({"count": 1, "context": StatusError(2)}, "too little free memory.*other programs"),
        ({"count": 1, "context": StatusError(46)}, "the GPU failed: status 46"),
    ],
)
def test_an_unusable_gpu(monkeypatch, machine, words):
    pretend(monkeypatch, **machine)
    with pytest.raises(ShardlabError, match=f"(?s){words}"):
        require_gpu()


def test_ranks_share_the_gpus_in_turn(monkeypatch):
    cupy = pretend(monkeypatch, count=4)
    assert require_gpu(6) is cupy
    cupy.cuda.Device.assert_called_once_with(2)


@on_host_and_gpu
def test_too_little_memory(open_device):
    with pytest.raises(ShardlabError, match="too little free memory"):
        open_device().allocate(2**45)


def test_a_gpu_that_nvrtc_does_not_know():
    sources = sources_of([transfer_sample(DType.INT8, (3,)).kernel])
    with pytest.raises(ShardlabError, match=r"cannot compile for this GPU \(sm_35\)"):
        nvrtc(35).compile(sources, lambda done, total: None)
