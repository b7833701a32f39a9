"""Stand-ins for the parts of CuPy and cuBLAS that the CUDA device calls. They enforce the real rules."""

import ctypes
import time
from types import SimpleNamespace

import numpy as np
from nest_reference import cast, widen
from numpy.lib.stride_tricks import as_strided

from shardlab.schema.dtypes import DType


class OutOfMemoryError(Exception):
    pass


class StatusError(Exception):
    def __init__(self, status):
        super().__init__(f"status {status}")
        self.status = status


class Graph:
    """Nodes are (work, the nodes that it follows)."""

    def __init__(self):
        self.nodes, self.streams = [], set()

    def upload(self, stream):
        pass

    def launch(self, stream):
        """Runs each node as early as its edges allow, the latest first, so that a missing edge shows."""
        done, stack = set(), list(range(len(self.nodes)))
        while stack:
            work, earlier = self.nodes[stack[-1]]
            if waiting := sorted(earlier - done):
                stack += waiting
            elif (node := stack.pop()) not in done:
                work()
                done.add(node)


class Event:
    def __init__(self, disable_timing=False):
        self.graph, self.nodes, self.time = None, frozenset(), None


class Stream:
    def __init__(self, known):
        self.ptr, self.graph, self.tail = len(known) + 1, None, frozenset()
        known[self.ptr] = self

    def enqueue(self, work):
        if self.graph is None:
            return work()
        self.graph.nodes.append((work, self.tail))
        self.tail = frozenset([len(self.graph.nodes) - 1])

    def begin_capture(self):
        assert self.graph is None, "the stream is already capturing"
        self.graph, self.tail = Graph(), frozenset()

    def end_capture(self):
        graph, self.graph = self.graph, None
        awaited = self.tail.union(*(earlier for _, earlier in graph.nodes))
        assert len(awaited) == len(graph.nodes), "a branch was not joined"
        for stream in graph.streams:
            stream.graph = None
        return graph

    def record(self, event):
        event.graph, event.nodes, event.time = self.graph, self.tail, time.perf_counter()
        return event

    def wait_event(self, event):
        assert event.graph is not None, "the event is not part of the capture"
        if self.graph is None:
            self.graph, self.tail = event.graph, frozenset()
            self.graph.streams.add(self)
        self.tail |= event.nodes

    def synchronize(self):
        assert self.graph is None, "a capturing stream cannot be synchronised"


class Driver:
    """A cubin is the path of a library."""

    CUDADriverError = StatusError
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8

    def __init__(self, streams, shim):
        self.streams, self.shim, self.shared_limits, self.parameter_counts = streams, shim, {}, {}

    def moduleLoadData(self, cubin):
        return ctypes.CDLL(cubin.decode())

    def moduleGetFunction(self, module, name):
        function = ctypes.cast(module[f"call_{name}"], ctypes.c_void_p).value
        self.parameter_counts[function] = ctypes.c_int.in_dll(module, f"count_{name}").value
        return function

    def funcSetAttribute(self, function, attribute, value):
        assert value <= 99 * 1024, "more shared memory than a block has on compute capability 8.6"
        self.shared_limits[function] = value

    def launchKernel(self, function, blocks, y, z, threads, ty, tz, shared_bytes, stream, parameters, extra):
        assert 0 < blocks < 2**31 and 0 < threads <= 1024 and threads % 32 == 0
        assert shared_bytes <= self.shared_limits.get(function, 48 * 1024)
        given = (ctypes.POINTER(ctypes.c_int64) * self.parameter_counts[function]).from_address(parameters)
        values = [ctypes.c_int64(pointer[0]) for pointer in given]  # The driver copies them now.

        def work():
            pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            fault = self.shim.launch(ctypes.c_void_p(function), blocks, threads, shared_bytes, pointers)
            assert fault is None, fault.decode()

        self.streams[stream].enqueue(work)


class Cublas:
    """Column-major gemm as the BLAS defines it. A handle is a position in `handles`."""

    def __init__(self, streams):
        self.streams, self.handles = streams, [None]

    def cublasCreate_v2(self, reference):
        reference._obj.value = len(self.handles)
        self.handles.append(SimpleNamespace(stream=None, workspace=None))

    def cublasDestroy_v2(self, handle):
        self.handles[handle.value] = None

    def cublasSetStream_v2(self, handle, stream):
        self.handles[handle.value] = SimpleNamespace(stream=self.streams[stream.value], workspace=None)

    def cublasSetWorkspace_v2(self, handle, workspace, nbytes):
        assert workspace.value % 256 == 0
        self.handles[handle.value].workspace = workspace.value

    def cublasSetMathMode(self, handle, mode):
        assert mode.value & 0xF == 0, "TF32 or another reduced precision was asked for"

    def cublasGemmEx(self, *given):
        zero, one = ctypes.c_int64(0), ctypes.c_int(1)
        batched = (*given[:10], zero, *given[10:13], zero, *given[13:17], zero, one, *given[17:])
        self.cublasGemmStridedBatchedEx(*batched)

    def cublasGemmStridedBatchedEx(self, *given):
        numbers = [each[0] if isinstance(each, ctypes.Array) else each.value for each in given]
        handle, transpose_a, transpose_b, m, n, k, alpha = numbers[:7]
        beta, (count, compute, _) = numbers[15], numbers[20:]
        dtypes = {0: "float32", 1: "float64", 2: "float16", 4: "complex64", 5: "complex128", 14: "bfloat16"}
        dtype = DType(dtypes[numbers[8]])
        assert (compute, given[6]._type_) == (
            (70, ctypes.c_double) if dtype.part is DType.FLOAT64 else (68, ctypes.c_float)
        )
        assert self.handles[handle].workspace and beta == 0

        def matrix(rows, columns, transposed, address, _, leading, stride):
            rows, columns = (columns, rows) if transposed else (rows, columns)
            assert leading >= rows, "the leading dimension is too small"
            first = np.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype.numpy)
            view = as_strided(first, (count, rows, columns), np.array([stride, 1, leading]) * dtype.itemsize)
            return view.mT if transposed else view

        a, b = matrix(m, k, transpose_a, *numbers[7:11]), matrix(k, n, transpose_b, *numbers[11:15])
        c = matrix(m, n, False, *numbers[16:20])

        def work():
            with np.errstate(all="ignore"):
                c[...] = cast(alpha * (widen(a) @ widen(b)), dtype)

        self.handles[handle].stream.enqueue(work)


def host_cupy(shim, memory_bytes):
    streams = {}
    current = Stream(streams)

    def empty(nbytes, dtype):
        if nbytes > memory_bytes:
            raise OutOfMemoryError(f"Out of memory allocating {nbytes:,} bytes")
        memory = np.empty(nbytes + 256, dtype)
        memory[: 2**22] = 0xFF  # NaNs, so that reading what was never written shows.
        return memory[-memory.ctypes.data % 256 :][:nbytes]

    cuda = SimpleNamespace(
        Stream=lambda non_blocking: Stream(streams),
        Event=Event,
        get_current_stream=lambda: current,
        get_elapsed_time=lambda start, end: 1000 * (end.time - start.time),
        driver=Driver(streams, shim),
        runtime=SimpleNamespace(CUDARuntimeError=StatusError, memGetInfo=lambda: (memory_bytes,) * 2),
        memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    )
    pool = SimpleNamespace(free_bytes=lambda: 0)
    return SimpleNamespace(
        cuda=cuda, empty=empty, asarray=np.array, get_default_memory_pool=lambda: pool, cublas=Cublas(streams)
    )
