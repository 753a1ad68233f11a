"""How all families compile, pad, feed batches and distribute."""

from tf_energy._runtime.compiler import (
    Function,
    as_input,
    cached,
    check_process,
    jit,
    require_tensorflow,
)
from tf_energy._runtime.internals import under_xla
from tf_energy._runtime.padding import map_blocks, pad_rows, padded_size

__all__ = [
    "Function",
    "as_input",
    "cached",
    "check_process",
    "jit",
    "map_blocks",
    "pad_rows",
    "padded_size",
    "require_tensorflow",
    "under_xla",
]
