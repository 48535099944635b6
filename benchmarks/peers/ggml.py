"""ggml's `mul_mat`, called in the shared libraries that llama-cpp-python installs."""

import ctypes
import functools
import weakref
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from jax_gemv._measure.timing import Contender
from peers.ggml_blocks import TYPES, stored


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_LIBRARY = ctypes.CDLL(str(next(Path(llama_cpp.__file__).parent.glob("lib/libggml-cpu.*"))))


_SILENT = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *_: None)
_LIBRARY.ggml_log_set(_SILENT, None)


def silence_llama_cpp() -> None:
    llama_cpp.llama_log_set(ctypes.cast(_SILENT, llama_cpp.llama_log_callback), None)


def has_avx512() -> bool:
    return bool(_LIBRARY.ggml_cpu_has_avx512())


def _call(name: str, *arguments: Any) -> Any:
    """Calls `ggml_<name>`. Its result comes back as a pointer, whatever its type."""
    function = _LIBRARY[f"ggml_{name}"]
    function.restype = c_void_p
    return c_void_p(function(*arguments))


@functools.cache
def _backend(threads: int) -> c_void_p:
    backend = _call("backend_cpu_init")
    _call("backend_cpu_set_n_threads", backend, c_int(threads))
    return backend


def _repacking() -> c_void_p | None:
    """The buffer type in which llama.cpp interleaves rows as it loads them, if any."""
    registry = _call("backend_cpu_reg")
    address = _call("backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts")
    types = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address.value)(None)
    for found in map(c_void_p, iter(iter(types).__next__, None)):
        if ctypes.cast(_call("backend_buft_name", found), c_char_p).value == b"CPU_REPACK":
            return found
    return None


def _fill(tensor: c_void_p, data: np.ndarray) -> None:
    _call(
        "backend_tensor_set", tensor, c_void_p(data.ctypes.data), c_size_t(0), c_size_t(data.nbytes)
    )


def _contender(
    format: str, a: Any, copies: int, x: Any, threads: int, buffer_type: c_void_p | None = None
) -> Contender | None:
    """One graph that multiplies each of its own copies of `a` by `x`, if that buffer type can."""
    rows, columns = map(c_int64, a.shape)
    vectors = np.atleast_2d(np.asarray(x, np.float32))
    weights, others = (_call("init", _InitParams(1 << 22, None, True)) for _ in range(2))
    matrices = [
        _call("new_tensor_2d", weights, TYPES[format], columns, rows) for _ in range(copies)
    ]
    operand = _call("new_tensor_2d", others, TYPES["float32"], columns, c_int64(len(vectors)))
    outputs = [_call("mul_mat", others, matrix, operand) for matrix in matrices]
    graph = _call("new_graph", others)
    for output in outputs:
        _call("build_forward_expand", graph, output)

    plain = _call("backend_cpu_buffer_type")
    buffers = [
        _call("backend_alloc_ctx_tensors_from_buft", context, kind)
        for context, kind in ((weights, buffer_type or plain), (others, plain))
    ]

    def run(passes: int) -> None:
        for _ in range(passes):
            _call("backend_graph_compute", _backend(threads), graph)

    for buffer, context in zip(buffers, (weights, others), strict=True):
        weakref.finalize(run, _call, "backend_buffer_free", buffer)
        weakref.finalize(run, _call, "free", context)
    supports = _LIBRARY["ggml_backend_supports_op"]
    supports.restype = c_bool
    if not supports(_backend(threads), outputs[0]):
        return None
    data = stored(a)
    for matrix in matrices:
        _fill(matrix, data)
    _fill(operand, vectors)
    run(1)
    result = np.empty((len(vectors), a.shape[0]), np.float32)
    address = c_void_p(result.ctypes.data)
    _call("backend_tensor_get", outputs[0], address, c_size_t(0), c_size_t(result.nbytes))
    return Contender(run, copies, result)


def contenders(format: str, a: Any, copies: int, x: Any, threads: int) -> dict[str, Contender]:
    """ggml as a file stores the weights, and repacked wherever llama.cpp would repack them."""
    if format not in TYPES:
        return {}
    found = {"ggml": _contender(format, a, copies, x, threads)}
    if repacking := _repacking():
        found["ggml repacked"] = _contender(format, a, copies, x, threads, repacking)
    return {name: contender for name, contender in found.items() if contender}
