"""A sequence of launches, captured once as a CUDA graph."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any

from shardlab.kernels.cuda.environment import explaining_failures
from shardlab.kernels.cuda.schedule import Slot

Enqueue = Callable[[], None]
"""Puts work on a stream."""


def _capture(stream: Any, enqueue: Enqueue) -> Any:
    # Collecting an old cuBLAS handle would synchronise the GPU, which ruins a capture.
    collecting = gc.isenabled()
    gc.disable()
    try:
        stream.begin_capture()
        enqueue()
    except BaseException:
        with suppress(Exception):  # The first error is the one that explains.
            stream.end_capture()
        raise
    else:
        return stream.end_capture()
    finally:
        if collecting:
            gc.enable()


class CudaRecording:
    def __init__(
        self, cupy: ModuleType, streams: Sequence[Any], steps: Sequence[tuple[Slot, Enqueue]], keep: object
    ) -> None:
        """`keep` owns the memory and handles that the steps refer to."""
        self._cupy, self._streams, self._steps, self._keep = cupy, streams, steps, keep
        self._events: dict[object, Any] = {}
        self._graph = _capture(streams[0], self._enqueue_all) if steps else None
        self._events.clear()

    def _enqueue_all(self) -> None:
        def mark(name: object, stream: Any) -> Any:
            self._events[name] = stream.record(self._cupy.cuda.Event(disable_timing=True))
            return self._events[name]

        # A stream joins the capture by awaiting one of its events, and must be awaited before the end.
        origin = self._streams[0]
        branches = [self._streams[n] for n in sorted({slot.stream for slot, _ in self._steps} - {0})]
        start = mark("start", origin)
        for branch in branches:
            branch.wait_event(start)
        awaited = {number for slot, _ in self._steps for number in slot.waits}
        for number, (slot, enqueue) in enumerate(self._steps):
            stream = self._streams[slot.stream]
            for earlier in slot.waits:
                stream.wait_event(self._events[earlier])
            enqueue()
            if number in awaited:
                mark(number, stream)
        for branch in branches:
            origin.wait_event(mark(("end", branch.ptr), branch))

    def run(self) -> None:
        # CuPy's own stream, so that the graph follows whatever filled its inputs.
        stream = self._cupy.cuda.get_current_stream()
        try:
            if self._graph is not None:
                self._graph.launch(stream)
            stream.synchronize()
        except Exception:
            with explaining_failures(self._cupy):  # Only now, since a whole step may take microseconds.
                raise

    def profile(self) -> list[float]:
        cuda, seconds = self._cupy.cuda, []
        with explaining_failures(self._cupy):
            cuda.get_current_stream().synchronize()
            for slot, enqueue in self._steps:
                stream = self._streams[slot.stream]
                graph = _capture(stream, enqueue)  # So that a launch's calls do not wait for Python.
                graph.upload(stream)
                start, end = cuda.Event(), cuda.Event()
                stream.record(start)
                graph.launch(stream)
                stream.record(end)
                stream.synchronize()
                seconds.append(cuda.get_elapsed_time(start, end) / 1000)
        return seconds
