from dataclasses import replace

import numpy as np
import pytest
from kernel_samples import NestBuilder, nest_samples, softmax_with_gradient

from shardlab.kernels.cpu.device import CpuDevice
from shardlab.kernels.nest import Reduce
from shardlab.schema.dtypes import DType

SAMPLES = nest_samples()


@pytest.fixture(scope="module")
def device():
    device = CpuDevice(2)
    device.build([sample.kernel for sample in SAMPLES.values()], lambda done, total: None)
    return device


@pytest.mark.parametrize("name", SAMPLES)
def test_a_nest_equals_the_reference(device, name):
    SAMPLES[name].check(SAMPLES[name].run(device), eps=0 if name.startswith("convert") else 32)
