"""Seeded nests of any form. Integer arithmetic makes every lost or repeated element show."""

import random

from host_gpu import on_host_and_gpu
from kernel_samples import NestBuilder

from shardlab.schema.dtypes import DType

SIZES = [(1, 2, 5), (1, 3, 8, 70, 530), (1, 2, 7, 24, 200, 1030, 4100, 17_001)]


def random_sample(seed):
    pick = random.Random(seed)
    while (sizes := [pick.choice(options) for options in SIZES])[0] * sizes[1] * sizes[2] > 300_000:
        pass
    nest, dtype = NestBuilder(*sizes), pick.choice([DType.INT8, DType.INT32, DType.INT64])

    def layout(loops):
        """`loops` and perhaps more, most often in the usual order."""
        chosen = [loop for loop in "brc" if loop in loops or pick.random() < 0.4]
        return "".join(chosen if pick.random() < 0.7 else pick.sample(chosen, len(chosen)))

    varies = {nest.load(loops, dtype): set(loops) for loops in map(layout, ("brc", "", ""))}
    totals = {}
    for _ in range(8):
        a, b = pick.choices(list(varies), k=2)
        combiner, kind = pick.choice(["sum", "sum", "max", "min"]), pick.random()
        if kind < 0.5:
            varies[nest.apply("({T})(({U}){0} + ({U}){1})", a, b)] = varies[a] | varies[b]
        elif kind < 0.8:
            varies[nest.reduce(a, "columns", combiner)] = varies[a] - {"c"}
        else:
            totals[nest.reduce(a, "rows", combiner)] = varies[a] - {"r"}
    for value, loops in pick.sample(list((varies | totals).items())[3:], 5):
        nest.store(value, layout(loops))
    return nest.sample()


@on_host_and_gpu
def test_random_nests_match_the_reference(open_device):
    device, samples = open_device(), [random_sample(seed) for seed in range(30)]
    device.build([sample.kernel for sample in samples], lambda done, total: None)
    for sample in samples:
        sample.check(sample.run(device))
