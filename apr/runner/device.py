"""Choosing the device on which a model runs."""

from typing import NamedTuple

import torch

from apr.byte_sizes import format_size
from apr.errors import UnsupportedError

CPU = torch.device("cpu")

_USABLE_SHARE = 0.8  # of a device's free memory, since its allocator leaves gaps


class Device(NamedTuple):
    torch: torch.device
    room: int = 0  # the bytes that are left there for streams
    note: str | None = None  # for the user, if a GPU was asked for or found


def is_available(name: str) -> bool:
    return bool(getattr(torch, name).is_available())


def choose_device(name: str | None, needed: int) -> Device:
    """Return the device of this name, or else CUDA if there is one, unless it lacks the `needed` bytes."""
    name = name or ("cuda" if is_available("cuda") else "cpu")
    if not is_available(name):
        raise UnsupportedError(f"torch {torch.__version__} finds no {name} device; use --device cpu")
    if name == "cpu":
        return Device(CPU)
    if name == "cuda":
        torch.cuda.empty_cache()  # What an earlier step has freed would otherwise count as taken.
        free = torch.cuda.mem_get_info()[0]
    else:
        free = torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    usable = int(_USABLE_SHARE * free)
    if needed > usable:
        sizes = f"{format_size(needed)}, and {name} has room for {format_size(usable)}"
        return Device(CPU, note=f"the model runs on the CPU, since a layer needs {sizes}")
    return Device(torch.device(name), usable - needed, f"the model runs on {name}; --device cpu avoids that")
