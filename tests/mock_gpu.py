"""A stand-in for a CUDA device, which checks where tensors are while the CPU does all the arithmetic.

A tensor is "on the GPU" if its storage is marked. As on a real one, it has no NumPy view, and an operation
that mixes it with a CPU tensor fails. calibration/test_cuda.py checks the results of CUDA's own kernels.
"""

import weakref
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_CUDA = torch.device("cuda")
_aten = torch.ops.aten
_TAKING_CPU_INDICES = {_aten.index, _aten.index_put_, _aten._index_put_impl_}


class Gpu:
    def __init__(self):
        self.operations = Counter()  # by name, of those that ran on the GPU
        self.on_cpu = Counter()
        self.is_default = False  # whether a new tensor is made there, as it is inside a call on the GPU
        self._storages = weakref.WeakSet()

    def has(self, tensor):
        return tensor.untyped_storage() in self._storages

    def mark(self, tensor, on_gpu=True):
        (self._storages.add if on_gpu else self._storages.discard)(tensor.untyped_storage())
        return tensor


def _is_cuda(value):
    return isinstance(value, torch.device | str) and str(value).startswith("cuda")


class _Placing(TorchFunctionMode):
    """Answers questions about devices, and moves tensors between them."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, gpu = kwargs or {}, self._gpu
        is_there = bool(args) and isinstance(args[0], torch.Tensor) and gpu.has(args[0])
        name = getattr(getattr(function, "__self__", None), "__name__", None) or function.__name__
        if is_there and name in (answers := {"device": _CUDA, "is_cpu": False, "is_cuda": True}):
            return answers[name]
        if is_there and name in ("numpy", "__array__"):
            raise TypeError("can't convert a cuda tensor to numpy")
        if function is torch.Tensor.cpu:
            function, args = torch.Tensor.to, (args[0], "cpu")
        if function is torch.device:
            return function(*args, **kwargs)
        places = [kwargs.get("device"), *(args[1:2] if function is torch.Tensor.to else ())]
        places = [_CUDA if torch.is_tensor(each) and gpu.has(each) else each for each in places]
        to_gpu = any(map(_is_cuda, places))
        args = ["cpu" if _is_cuda(each) else each for each in args]
        kwargs = {key: "cpu" if _is_cuda(each) else each for key, each in kwargs.items()}
        before = gpu.is_default
        gpu.is_default = any(torch.is_tensor(each) and gpu.has(each) for each in tree_leaves(args))
        try:
            result = function(*args, **kwargs)
        finally:
            gpu.is_default = before
        moves = to_gpu or any(str(each) == "cpu" for each in places)
        if moves and torch.is_tensor(result) and gpu.has(result) != to_gpu:
            return gpu.mark(result.clone(), to_gpu)
        return result


class _Checking(TorchDispatchMode):
    """Sees every operation, those of a backward pass too."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        gpu, kind = self._gpu, operation.overloadpacket
        checked = args[:1] if kind is _aten.copy_ else (args, kwargs)
        if kind in _TAKING_CPU_INDICES and gpu.has(args[0]):
            checked = (args[0], args[2:])
        with torch._C.DisableTorchFunction():
            tensors = [each for each in tree_leaves(checked) if torch.is_tensor(each)]
            is_there = any(map(gpu.has, tensors)) if tensors else gpu.is_default
            if is_there and any(each.ndim and not gpu.has(each) for each in tensors):
                raise AssertionError(f"{operation} got tensors on both devices")
            result = operation(*args, **kwargs or {})
            (gpu.operations if is_there else gpu.on_cpu)[kind.__name__] += 1
            for each in tree_leaves(result) if is_there else ():
                if torch.is_tensor(each) and not each.is_meta:
                    gpu.mark(each)
        return result


@contextmanager
def mock_gpu(free=1 << 40):
    gpu, generator, apply = Gpu(), torch.Generator, BackwardCFunction.apply

    def backward(*arguments):
        with _Placing(gpu):  # torch turns the mode off inside a backward pass.
            return apply(*arguments)

    with (
        mock.patch.object(BackwardCFunction, "apply", backward),
        mock.patch("apr.runner.device.is_available", lambda name: name != "mps"),
        mock.patch("torch.cuda.mem_get_info", return_value=(free, free)),
        mock.patch("apr.calibration.sensitivity.Generator", return_value=generator()),
        _Placing(gpu),
        _Checking(gpu),
    ):
        yield gpu
