"""Runs exports in the C++ loader that TensorFlow Serving uses, through libtensorflow's C API.

`cpp_loader.py LIBRARY` reads pickled `(version, feeds, fetches)` requests and writes the replies.
It cannot share a process with Python's TensorFlow. Like a server, it checks no shapes.
"""

import ctypes
import functools
import pickle
import sys
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p

import numpy as np

DTYPES = {1: "float32", 2: "float64", 3: "int32", 7: "object", 9: "int64", 10: "bool"}
STRING_SIZE = 24  # sizeof(TF_TString)
library = ctypes.CDLL(sys.argv[1])


class Output(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


class Pointer(c_void_p):
    """A subclass, so that ctypes does not turn it into an int."""


def call(name, *arguments, returns=Pointer):
    function = getattr(library, f"TF_{name}")
    function.restype = returns
    return function(*arguments)


def checked(name, *arguments):
    status = call("NewStatus")
    result = call(name, *arguments, status)
    if call("GetCode", status, returns=c_int):
        raise RuntimeError(call("Message", status, returns=c_char_p).decode())
    return result


def array_of(kind, values):
    return (kind * len(values))(*values)


def strings_of(tensor, count):
    start = call("TensorData", tensor).value
    return [Pointer(start + STRING_SIZE * index) for index in range(count)]


def to_tensor(array):
    code = next(code for code, name in DTYPES.items() if array.dtype == name)
    size = array.size * STRING_SIZE if array.dtype == object else array.nbytes
    shape = array_of(c_int64, array.shape)
    tensor = call("AllocateTensor", code, shape, array.ndim, c_size_t(size))
    if array.dtype != object:
        ctypes.memmove(call("TensorData", tensor), array.tobytes(), size)
        return tensor
    for string, text in zip(strings_of(tensor, array.size), array.flat, strict=True):
        data = text.encode() if isinstance(text, str) else text
        call("StringInit", string)
        call("StringCopy", string, data, c_size_t(len(data)))
    return tensor


def to_array(tensor):
    rank = call("NumDims", tensor, returns=c_int)
    shape = [call("Dim", tensor, axis, returns=c_int64) for axis in range(rank)]
    dtype = DTYPES[call("TensorType", tensor, returns=c_int)]
    if dtype != "object":
        size = call("TensorByteSize", tensor, returns=c_size_t)
        data = ctypes.string_at(call("TensorData", tensor), size)
        return np.frombuffer(data, dtype).reshape(shape)
    texts = [
        ctypes.string_at(
            call("StringGetDataPointer", string), call("StringGetSize", string, returns=c_size_t)
        )
        for string in strings_of(tensor, int(np.prod(shape)))
    ]
    return np.array(texts, object).reshape(shape)


@functools.cache
def load(version):
    graph, options, tags = (
        call("NewGraph"),
        call("NewSessionOptions"),
        array_of(c_char_p, [b"serve"]),
    )
    path = version.encode()
    return graph, checked("LoadSessionFromSavedModel", options, None, path, tags, 1, graph, None)


def run(version, feeds, fetches):
    """Returns an array for each tensor name in `fetches`, given tensor name -> array."""
    graph, session = load(version)

    def outputs(names):
        parts = [name.rsplit(":", 1) for name in names]
        found = [Output(call("GraphOperationByName", graph, n.encode()), int(i)) for n, i in parts]
        return array_of(Output, found)

    results = (Pointer * len(fetches))()
    fed = outputs(feeds), array_of(Pointer, [to_tensor(a) for a in feeds.values()]), len(feeds)
    checked(
        "SessionRun", session, None, *fed, outputs(fetches), results, len(fetches), None, 0, None
    )
    return [to_array(tensor) for tensor in results]


while sys.stdin.buffer.peek(1):
    try:
        reply = run(*pickle.load(sys.stdin.buffer))
    except RuntimeError as error:
        reply = error
    pickle.dump(reply, sys.stdout.buffer)
    sys.stdout.buffer.flush()
