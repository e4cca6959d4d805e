"""Runs programs that use the Python package, and reads tensors as the reference does."""

import ctypes
import sys
import textwrap

import numpy as np
import safetensors

from tests.support.checkpoints import files_of

# Takes a tensor through DLPack as a framework would, and reads it back with the driver.
CUDA_CONSUMER = """
        import ctypes, hashlib, json
        from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
        from weightlift import _engine
        cuda = ctypes.CDLL("libcuda.so.1")
        pointer_of = ctypes.pythonapi.PyCapsule_GetPointer
        pointer_of.restype, pointer_of.argtypes = c_void_p, [ctypes.py_object, ctypes.c_char_p]
        def enter(gpu):
            context = c_void_p()
            assert cuda.cuInit(0) == 0 == cuda.cuDevicePrimaryCtxRetain(byref(context), gpu)
            assert cuda.cuCtxPushCurrent_v2(context) == 0
        def leave(gpu):
            assert cuda.cuCtxPopCurrent_v2(byref(c_void_p())) == 0
            assert cuda.cuDevicePrimaryCtxRelease_v2(gpu) == 0
        def digest(buffer):
            capsule = buffer.__dlpack__(stream=1)
            tensor = pointer_of(capsule, b"dltensor")
            data, (kind, gpu) = c_uint64.from_address(tensor), (c_int * 2).from_address(tensor + 8)
            assert (kind, gpu) == (2, int(buffer.device[5:])) and data.value % 256 == 0
            enter(gpu)
            host = ctypes.create_string_buffer(buffer.nbytes)
            assert cuda.cuMemcpyDtoH_v2(host, data, c_size_t(buffer.nbytes)) == 0
            leave(gpu)
            return hashlib.sha256(host).hexdigest()
"""


def program(code, *args):
    """The command line for `code`, which finds `sys` and `weightlift` imported."""
    return [sys.executable, "-c", f"import sys, weightlift\n{textwrap.dedent(code)}", *args]


def stored_bytes(checkpoint):
    """Each tensor's, as the safetensors package reads them."""
    return {
        name: bytes(tensor["data"])
        for path in files_of(checkpoint)
        for name, tensor in safetensors.deserialize(path.read_bytes())
    }


def address_of(tensor):
    if isinstance(tensor, np.ndarray):
        return tensor.ctypes.data
    return tensor.data_ptr() if hasattr(tensor, "data_ptr") else tensor.unsafe_buffer_pointer()


def bytes_of(tensor):
    """Of any framework's contiguous tensor in host memory."""
    if hasattr(tensor, "data_ptr"):
        assert tensor.is_contiguous()
        return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
    return np.asarray(tensor).tobytes()


def contents(tensors):
    return {name: bytes_of(tensor) for name, tensor in dict(tensors).items()}
