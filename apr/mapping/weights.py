"""A model's tensors under the other side's names and in its order, checked against the architecture."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from apr.architectures.rules import (
    HEAD,
    HF_OUTPUT,
    LAYERS,
    OUTPUT,
    VOCABULARY,
    WIDTH,
    Architecture,
    Module,
)
from apr.errors import FormatError, UnsupportedError, located
from apr.tensors.ops import Transposer, deinterleaved, interleaved
from apr.tensors.recoded import recoded
from apr.tensors.source import Source, Tensor

Sizes = Mapping[str, Any]


def _expected(architecture: Architecture, sizes: Sizes) -> Iterator[tuple[Module, tuple[int, ...], bool]]:
    """Each tensor, as a module with the tensor's full names; its shape in GGUF; and if it is required."""
    yield Module(OUTPUT, HF_OUTPUT, ()), (sizes[VOCABULARY], sizes[WIDTH]), False
    for module in architecture.modules_of(sizes[LAYERS]):
        factors = ((length,) if isinstance(length, str) else length for length in module.shape)
        shape = tuple(math.prod(sizes[f] if isinstance(f, str) else f for f in length) for length in factors)
        gguf, name = module.gguf, architecture.prefix + module.hugging_face
        yield module._replace(gguf=f"{gguf}.weight", hugging_face=f"{name}.weight"), shape, True
        if module.bias != "never":
            bias = module._replace(gguf=f"{gguf}.bias", hugging_face=f"{name}.bias", transposed=False)
            yield bias, shape[:1], module.bias == "always"


def _match(
    tensors: Mapping[str, Tensor], architecture: Architecture, sizes: Sizes, *, from_gguf: bool
) -> Iterator[tuple[Module, Tensor]]:
    """Pair each tensor with its module, in the tensors' order, so that a file is read front to back."""
    modules = {}
    for module, shape, required in _expected(architecture, sizes):
        name = module.gguf if from_gguf else module.hugging_face
        expected = shape[::-1] if module.transposed and not from_gguf else shape
        if name not in tensors:
            if required:
                raise FormatError(f"it lacks the tensor {name!r}, which a {architecture.name} model needs")
        elif tensors[name].shape != expected:
            raise FormatError(
                f"tensor {name!r}: the model's settings imply the shape {list(expected)}, "
                f"found {list(tensors[name].shape)}"
            )
        modules[name] = module
    for name, tensor in tensors.items():
        if name not in modules:
            raise UnsupportedError(
                f"tensor {name!r}: a {architecture.name} model of {sizes[LAYERS]} layers has no place for it"
            )
        yield modules[name], tensor._replace(alias=None)


def full_names(
    source: Source, architecture: Architecture, notes: list[str], *, tied: bool
) -> dict[str, Tensor]:
    """The tensors that llama.cpp needs, named as in a model with a head. A tied output is left out."""
    tensors, derived = {}, []
    for name, tensor in source.tensors.items():
        short = name.removeprefix(architecture.prefix)
        full = name if name == HF_OUTPUT else architecture.prefix + short
        if re.fullmatch(architecture.derived, short):
            derived.append(name)
        elif full in tensors:
            raise FormatError(f"it has the tensor {short!r} both with and without {architecture.prefix!r}")
        else:
            tensors[full] = tensor._replace(alias=tensor.alias or name, origins=(name,))
    if derived:
        notes.append(
            f"left out {len(derived)} tensors that llama.cpp computes itself, such as {derived[0]!r}"
        )

    embedding = f"{architecture.prefix}{architecture.modules[0].hugging_face}.weight"
    output = tensors.get(HF_OUTPUT)
    if output is None and not tied:
        notes.append(f"it has no {HF_OUTPUT!r}, so llama.cpp will use the token embeddings as its output")
    elif output is not None and (
        tied if embedding not in tensors else tensors[embedding].alias == output.alias
    ):
        tensors.setdefault(embedding, output)
        del tensors[HF_OUTPUT]
    return tensors


def to_gguf(
    tensors: Mapping[str, Tensor],
    architecture: Architecture,
    sizes: Sizes,
    place: str,
    notes: list[str],
    *,
    may_decode: bool,
) -> dict[str, Tensor]:
    """`tensors` are as `full_names` gives them. Only if it `may_decode` can it transpose quantized ones."""
    result, transposed, decoded = {}, Transposer(), 0
    for module, tensor in _match(tensors, architecture, sizes, from_gguf=False):
        with located(f"tensor {module.hugging_face!r}"):
            if module.transposed and tensor.decodable_type().quantized and not may_decode:
                raise UnsupportedError(
                    f"GGUF stores it transposed, which its {tensor.dtype} blocks do not allow. Export "
                    "the unquantized model with -q, or accept the loss and decode it with --dtype float16"
                )
            if module.transposed:
                decoded += tensor.decodable_type().quantized
                tensor = transposed(_decoded(tensor, f"{place}: tensor {module.hugging_face!r}"))
        result[module.gguf] = interleaved(tensor, sizes[HEAD]) if module.interleaved else tensor
    if decoded:
        notes.append(f"decoded {decoded} quantized weights to transpose them, so their error stays")
    return result


def from_gguf(
    tensors: Mapping[str, Tensor], architecture: Architecture, sizes: Sizes, place: str
) -> dict[str, Tensor]:
    result, transposed = {}, Transposer()
    for module, tensor in _match(tensors, architecture, sizes, from_gguf=True):
        with located(f"tensor {module.gguf!r}"):
            if module.transposed:
                tensor = transposed(_decoded(tensor, f"{place}: tensor {module.gguf!r}"))
        tensor = tensor._replace(origins=(module.gguf,))
        result[module.hugging_face] = deinterleaved(tensor, sizes[HEAD]) if module.interleaved else tensor
    return result


def _decoded(tensor: Tensor, place: str) -> Tensor:
    return recoded(tensor, "F32", place) if tensor.decodable_type().quantized else tensor


def sizes_in(tensors: Mapping[str, Tensor], architecture: Architecture, *, from_gguf: bool) -> dict[str, int]:
    """The sizes that the shapes of the first layer and the embeddings show."""
    sizes: dict[str, int] = {}
    for module in architecture.modules_of(1):
        name = module.gguf if from_gguf else architecture.prefix + module.hugging_face
        if f"{name}.weight" in tensors:
            shape = tensors[f"{name}.weight"].shape[:: -1 if module.transposed and not from_gguf else 1]
            for size, length in zip(module.shape, shape, strict=False):
                if isinstance(size, str):
                    sizes.setdefault(size, length)
    return sizes
