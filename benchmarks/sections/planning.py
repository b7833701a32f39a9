"""`shardlab plan llama70b`, whole process, as layers and devices grow."""

from harness import Options, time_shardlab
from table import Table

LAYERS_AND_FSDP = [(40, 128), (80, 128), (160, 128), (80, 1024)]
TP = 8


def measure(options: Options) -> Table:
    runs = {}
    for layers, fsdp in LAYERS_AND_FSDP:
        # The batch grows with the mesh. The model's memory budget is for its own size, so it is lifted.
        overrides = [f"dims.L={layers}", f"dims.B={fsdp}", f"context.mesh.fsdp={fsdp}", "expect={}"]
        runs[layers, fsdp * TP] = time_shardlab("plan", "llama70b", *(f"--set={each}" for each in overrides))
    rows = [
        {"layers": layers, "devices": devices, "time_s": run.seconds, "peak_memory_in_bytes": run.peak_memory}
        for (layers, devices), run in runs.items()
    ]
    _, base, deeper, wider = (run.seconds for run in runs.values())
    return Table(
        rows, {"twice_the_layers_ratio": deeper / base, "eight_times_the_devices_ratio": wider / base}
    )
