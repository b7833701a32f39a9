"""matmul_exp, forward + backward, on 8 played ranks and in JAX on 8 host devices."""

from harness import EIGHT_HOST_DEVICES, KEEP_PAGES, Options
from race import Worker, race
from table import Table

MODEL = "matmul_exp"


def measure(options: Options) -> Table:
    with Worker(KEEP_PAGES | EIGHT_HOST_DEVICES) as peer, Worker() as ours:
        arrays = ours.call("ours:inputs", MODEL)
        ours.prepare("ours:step", MODEL, arrays)
        peer.prepare("with_xla:step", MODEL, arrays)
        times = race({"jax.jit": peer, "shardlab": ours})
    return Table(
        [{"contender": name, "step_s": seconds} for name, seconds in times.items()],
        {"speedup_ratio": times["jax.jit"] / times["shardlab"]},
    )
