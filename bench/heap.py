"""Fixing the state of malloc's heap, on which safetensors' speed depends more than on anything else."""

import ctypes

import safetensors.numpy


def _forget_earlier_loads():
    """A program's first load gets its pages from the system. glibc may keep them for the next one."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _keep_the_peers_pages(path):
    """The best case for safetensors: a live block at the top of the heap stops glibc from trimming it."""
    safetensors.numpy.load_file(path)  # Freeing large blocks makes glibc put the next ones on the heap.
    tensors = safetensors.numpy.load_file(path)
    return max(tensors.values(), key=lambda array: array.ctypes.data if array.nbytes < 1 << 24 else 0)


def beside_safetensors(compare, key, ours, path, *, again):
    """Compare a first load, or one that is repeated in the same process."""
    _held = _keep_the_peers_pages(path) if again else None
    return compare(
        f"{key}-again" if again else key,
        ours,
        lambda: safetensors.numpy.load_file(path),
        nbytes=path.stat().st_size,
        setup=(lambda: None) if again else _forget_earlier_loads,
    )
