"""Loading a file's tensors into a module."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple, Unpack

import torch
from torch import nn

from apr.checkpoints import unpack, with_own_adapter
from apr.checkpoints.quantization_config import declared_scheme, saved_by_mlx
from apr.errors import ModelTypeError, located, plain_memory_errors, some_of
from apr.quant.linear import is_int8
from apr.runner.pretrained import translating_errors
from apr.tensors.options import Access, OpenOptions, Readable
from apr.tensors.source import Source
from apr.torch.fused import fuse_decoders
from apr.torch.modules import TensorSlot, place, stays_quantized, tied_slots
from apr.torch.state_dict import open_tensors, read_weights
from apr.torch.weight import QuantizedWeight

NAMES_SHOWN = 8


class Unmatched(NamedTuple):
    """The model's names that the file lacks, and the file's names that the model lacks."""

    missing_keys: list[str]
    unexpected_keys: list[str]


@plain_memory_errors()
def load_model(
    model: nn.Module,
    source: Readable,
    *,
    strict: bool = True,
    activations: str = "float32",
    **options: Unpack[OpenOptions],
) -> Unmatched:
    """Fill a module, also one built on the meta device. Returns the missing and the unexpected names.

    Quantized weights of Linear and Embedding modules on the CPU stay quantized and mapped, for inference, as
    do transformers' Conv1D and experts. Other tensors are dequantized, and take the model's dtypes.
    `activations` is as for `apr.linear`. With `strict`, a missing or unexpected name is a ModelTypeError, as
    a wrong shape always is. A file that is refused leaves the model as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"load_model takes a torch module, then a path, not a {type(model).__name__}")
    access, groups, int8 = Access.of(options), list(tied_slots(model)), is_int8(activations)
    with open_tensors(source, access) as opened, located(opened.name):
        own = {slot.name for slots in groups for slot in slots}
        renamed = _Renamed(model, _unpacked_for(own, with_own_adapter(opened)), own)
        unmatched = _match(groups, renamed.shapes, strict)
        tensors = renamed.read(own, access)
        _run_pre_hooks(model, tensors, strict)
        _match(groups, {name: tuple(tensor.shape) for name, tensor in tensors.items()}, strict)
        found = [(slots, _common_value(slots, tensors)) for slots in groups]
    _rebuild_buffers(model, [slots for slots, value in found if value is None and _needs_rebuilding(slots)])

    taken = set()
    for slots, value in found:
        if value is None:
            continue
        target = slots[0].tensor
        if (
            target.is_meta
            or isinstance(target, QuantizedWeight)
            or (stays_quantized(value, slots) and target.is_cpu)
        ):
            # What is tied in the file but not in the model must not share its memory.
            place(value.to(target.dtype, copy=id(value) in taken), slots, int8=int8)
            taken.add(id(value))
        else:
            with torch.no_grad():
                target.copy_(value)
    _run_post_hooks(model, unmatched)
    if int8:
        fuse_decoders(model)
    return unmatched


def _unpacked_for(own: set[str], source: Source) -> Source:
    """Decode another tool's quantized weights, unless the model has a place for their scales too."""
    is_packed = not source.tensors.keys() <= own and declared_scheme(source)
    if not (is_packed or saved_by_mlx(source)):
        return source
    plain = unpack(source)
    return plain if own.isdisjoint(source.tensors.keys() - plain.tensors.keys()) else source


class _Renamed:
    """A file's tensors under a model's names. transformers' rules rename any that the model lacks."""

    def __init__(self, model: nn.Module, source: Source, own: set[str]) -> None:
        self._model, self._source = model, source
        self.shapes = {name: tensor.shape for name, tensor in source.tensors.items()}
        self._rules = []
        is_pretrained = any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)
        if is_pretrained and (others := self.shapes.keys() - own):
            from apr.runner.renames import find_rules

            self._rules = [rule for rule in find_rules(model, others) if rule.name not in self.shapes]
            for rule in self._rules:
                with translating_errors(f"tensor {rule.all_origins()[0]!r}"):
                    made = rule.apply(model, lambda name: torch.empty(self.shapes.pop(name), device="meta"))
                self.shapes |= {name: tuple(value.shape) for name, value in made.items()}
            # transformers ignores some stored tensors, such as GPT-2's attention masks.
            unused = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
            for name in others & self.shapes.keys():
                if any(re.search(pattern, name) for pattern in unused):
                    del self.shapes[name]

    def read(self, own: set[str], access: Access) -> dict[str, torch.Tensor]:
        names = [name for name in self._source.tensors if name in own]
        origins = [origin for rule in self._rules for origin in rule.all_origins()]
        tensors = read_weights(self._source, [*names, *origins], access)
        for rule in self._rules:
            tensors |= rule.apply(self._model, tensors.pop)
        return tensors


def _match(groups: list[list[TensorSlot]], stored: Mapping[str, tuple[int, ...]], strict: bool) -> Unmatched:
    slots = {slot.name: slot for group in groups for slot in group}
    absent = (group for group in groups if not any(slot.name in stored for slot in group))
    missing = [slot.name for group in absent for slot in group if slot.persistent]
    unexpected = [name for name in stored if name not in slots]
    if strict and (missing or unexpected):
        faults = [f"it lacks {some_of(missing, NAMES_SHOWN)}"] if missing else []
        faults += [f"the model has no place for {some_of(unexpected, NAMES_SHOWN)}"] if unexpected else []
        raise ModelTypeError(f"{', and '.join(faults)}. Pass strict=False to load the rest")
    for name, slot in slots.items():
        if name in stored and stored[name] != tuple(slot.tensor.shape):
            raise ModelTypeError(
                f"tensor {name!r}: the model expects the shape {tuple(slot.tensor.shape)}, "
                f"found {stored[name]}"
            )
    return Unmatched(missing, unexpected)


def _run_pre_hooks(model: nn.Module, tensors: dict[str, torch.Tensor], strict: bool) -> None:
    """Let the hooks that `load_state_dict` would call first change the tensors."""
    errors: list[str] = []
    for name, module in model.named_modules(remove_duplicate=False):
        for hook in module._load_state_dict_pre_hooks.values():
            hook(tensors, f"{name}." if name else "", {}, strict, [], [], errors)
    if errors:
        raise ModelTypeError(f"a hook of the model refuses it: {errors[0]}")


def _run_post_hooks(module: nn.Module, unmatched: Unmatched) -> None:
    for child in module.children():
        _run_post_hooks(child, unmatched)
    for hook in module._load_state_dict_post_hooks.values():
        hook(module, unmatched)


def _common_value(slots: list[TensorSlot], tensors: Mapping[str, torch.Tensor]) -> torch.Tensor | None:
    names = [slot.name for slot in slots if slot.name in tensors]
    for name in names[1:]:
        if tensors[name] is not tensors[names[0]] and not torch.equal(tensors[name], tensors[names[0]]):
            raise ModelTypeError(
                f"the model ties {some_of(names, NAMES_SHOWN)}, but their values differ. Untie them"
            )
    return tensors[names[0]] if names else None


def _needs_rebuilding(slots: list[TensorSlot]) -> bool:
    """Return whether this is a buffer that no file holds, and that building on the meta device left empty."""
    return slots[0].tensor.is_meta and not any(slot.persistent for slot in slots)


def _rebuild_buffers(model: nn.Module, empty: list[list[TensorSlot]]) -> None:
    by_module: dict[nn.Module, list[list[TensorSlot]]] = defaultdict(list)
    for slots in empty:
        by_module[slots[0].module].append(slots)
    rebuilt = []
    for groups in by_module.values():
        own = [slots[0] for slots in groups]
        # A buffer has been computed if its value does not depend on what it held before.
        first, second = (_initialized(own, _initializer(model, own[0]), filler) for filler in (0, 1))
        for slots, one, other in zip(groups, first, second, strict=True):
            if not torch.equal(one, other):
                raise ValueError(
                    f"the buffer {slots[0].name!r} is on the meta device, and no file holds it since it is "
                    "not persistent: create it with device='cpu', or compute it in reset_parameters"
                )
            rebuilt.append((one, slots))
    for tensor, slots in rebuilt:
        place(tensor, slots)


def _initializer(model: nn.Module, slot: TensorSlot) -> Callable[[], object]:
    """Return what computes a module's buffers: the enclosing transformers model, or `reset_parameters`."""
    path = slot.name.split(".")[:-1]
    for depth in range(len(path), -1, -1):
        owner = model.get_submodule(".".join(path[:depth]))
        if hasattr(owner, "_init_weights") and hasattr(owner, "config"):
            return lambda: owner._init_weights(slot.module)
    return getattr(slot.module, "reset_parameters", lambda: None)


def _initialized(
    slots: list[TensorSlot], initialize: Callable[[], object], filler: int
) -> list[torch.Tensor]:
    """Return one module's buffers after `initialize`. It runs on placeholders, so no weight changes."""
    held = [(slot, slot.tensor) for group in tied_slots(slots[0].module) for slot in group]
    try:
        for slot, tensor in held:
            blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            if isinstance(tensor, nn.Parameter):
                blank = nn.Parameter(blank, requires_grad=False)
            setattr(slot.module, slot.attribute, blank)
        for slot in slots:
            setattr(slot.module, slot.attribute, torch.full_like(slot.tensor, filler, device="cpu"))
        with torch.no_grad(), torch.device("cpu"):
            initialize()
        return [slot.tensor for slot in slots]
    finally:
        for slot, tensor in held:
            setattr(slot.module, slot.attribute, tensor)
