"""Runs programs that use the Python package, and reads tensors as the reference does."""

import ctypes
import sys
import textwrap

import numpy as np
import safetensors

from tests.support.checkpoints import files_of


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
