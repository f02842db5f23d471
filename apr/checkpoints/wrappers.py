"""Removes what the wrappers of training add to a model's names: torch.compile, DDP, FSDP and peft."""

import re
from collections.abc import Collection
from dataclasses import replace

from apr.errors import UnsupportedError
from apr.formats.huggingface.config import CONFIG, as_json
from apr.formats.huggingface.weights import ADAPTER_CONFIG, json_if_valid
from apr.tensors.source import Naming, Source

# torch.compile, activation checkpointing, FSDP and Lightning hold a module under these names, at any depth.
INNER_WRAPPER = re.compile(
    r"(?<![^.])_(?:orig_mod|(?:checkpoint_wrapped|fsdp_wrapped|fpw|orig|forward)_module)\.(?=.)", re.DOTALL
)
# A model may have a `module` of its own, so this counts as DDP's or Opacus's only before every name.
_OUTER_WRAPPER = re.compile(r"_?module\.(?=.)", re.DOTALL)
_PEFT_PREFIX = "base_model.model."
_FACTOR = re.compile(r"\.lora_(?:embedding_)?[AB]\b")
_CHECKPOINT_FORMATS = ("huggingface", "pytorch", "safetensors")


def bare_names(source: Source) -> dict[str, str]:
    """Return the model's own name for each tensor that a wrapper has renamed.

    The result is empty if two tensors would then have one name.
    """
    names = [INNER_WRAPPER.sub("", name) for name in source.tensors]
    while names and all(map(_OUTER_WRAPPER.match, names)):
        names = [name.partition(".")[2] for name in names]
    in_peft = all(name.startswith(_PEFT_PREFIX) for name in names)
    if in_peft and _is_whole_model(source) and not _first_factor(names):
        names = [name.removeprefix(_PEFT_PREFIX).replace(".base_layer.", ".") for name in names]
    if len(set(names)) < len(names):
        return {}
    return {old: new for old, new in zip(source.tensors, names, strict=True) if old != new}


def unwrapped(source: Source) -> Source:
    """Return the source with the names that its model has without wrappers, in its config too."""
    source, bare = _with_own_class(source), bare_names(source)
    if not bare:
        return source
    tensors = {
        bare.get(name, name): tensor._replace(
            alias=tensor.alias and bare.get(tensor.alias, tensor.alias), origins=(name,)
        )
        for name, tensor in source.tensors.items()
    }
    old, new = next(iter(bare.items()))
    return replace(source, tensors=tensors).noting(
        f"removed what training's wrappers added to the names, so {old!r} is now {new!r}"
    )


def unwrap_checkpoint(source: Source, naming: Naming) -> Source:
    """Remove the wrappers' names from a checkpoint that torch wrote, as a step of a conversion.

    Names that a program gave to `save` stay, in the file and in copies of it, unless the output needs the
    names of the model's architecture.
    """
    if naming is Naming.GGUF and _is_whole_model(source) and (factor := _first_factor(source.tensors)):
        raise UnsupportedError(
            f"it was saved inside peft's wrappers, with factors such as {factor!r}, and no {ADAPTER_CONFIG} "
            "gives their strength. Save it after merge_and_unload(), or save the adapter and use --lora"
        )
    needs_names = naming is Naming.GGUF or (naming is Naming.HUGGING_FACE and source.format != "memory")
    may_be_wrapped = source.format in _CHECKPOINT_FORMATS or (CONFIG in source.files and needs_names)
    return unwrapped(source) if may_be_wrapped else source


def _is_whole_model(source: Source) -> bool:
    return CONFIG in source.files and ADAPTER_CONFIG not in source.files


def _first_factor(names: Collection[str]) -> str | None:
    return next(filter(_FACTOR.search, names), None)


def _with_own_class(source: Source) -> Source:
    """Remove the prefix that FSDP2 gives a model's class, which earlier releases of transformers saved."""
    match config := json_if_valid(source.files.get(CONFIG)):
        case {"architectures": [str(name)]} if name.startswith("FSDP"):
            config["architectures"] = [name.removeprefix("FSDP")]
            return replace(source, files={**source.files, CONFIG: as_json(config)}).noting(
                f"removed the prefix 'FSDP' from the model's class in {CONFIG}"
            )
    return source
