"""Runs a kernel on PyTorch's tensors and stream: python launch.py libphobos.so saxpy.ph"""

import os
import sys
from ctypes import CDLL, byref, c_char_p, c_float, c_size_t, c_uint64, c_void_p

import torch

PHOBOS_TYPE_F32 = 11
phobos = CDLL(os.path.abspath(sys.argv[1]))
phobos.phobos_error_message.restype = c_char_p


def call(name: str, *arguments: object) -> None:
    function = phobos[f"phobos_{name}"]
    function.restype = c_void_p
    if error := c_void_p(function(*arguments)):
        message = phobos.phobos_error_message(error, None).decode()
        phobos.phobos_error_free(error)
        raise RuntimeError(message)


def new(name: str, *arguments: object) -> c_void_p:
    call(name, *arguments, byref(handle := c_void_p()))
    return handle


x, y = torch.randn(1_000_000, device="cuda"), torch.randn(1_000_000, device="cuda")
expected = y + 2 * x

path = os.fsencode(sys.argv[2])
device = new("device_new", b"cuda", c_size_t(4))
saxpy = new("function_new", device, new("kernel_request_from_file", path, c_size_t(len(path))))
for index, tensor in enumerate([x, y]):
    buffer = new("buffer_adopt", device, c_uint64(tensor.data_ptr()), c_size_t(tensor.nbytes))
    shape, rank = (c_size_t * tensor.dim())(*tensor.shape), c_size_t(tensor.dim())
    call("function_set_tensor", saxpy, c_size_t(index), PHOBOS_TYPE_F32, buffer, shape, rank)
call("function_set_scalar", saxpy, c_size_t(2), PHOBOS_TYPE_F32, byref(c_float(2)))
call("function_launch", saxpy, None, c_void_p(torch.cuda.current_stream().cuda_stream))

torch.testing.assert_close(y, expected)
print("y += 2 * x agrees with PyTorch")
