"""Gives a model that MLX saved the names, shapes and values that it has in transformers."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from apr.architectures.mlx import LAYOUTS, Change, Layout
from apr.architectures.multimodal import text_settings
from apr.errors import FormatError, UnsupportedError, located
from apr.formats.huggingface.config import CONFIG, Files, Settings, as_json
from apr.tensors.ops import AddOne, Decode
from apr.tensors.recoded import recoded
from apr.tensors.source import Source, Tensor

# Only MLX acts on these settings: the first changes RoPE's pairs, and the second names the model's own code.
_OWN_SETTINGS = ("rope_traditional", "model_file")
_LANGUAGE_MODEL = "language_model."


def from_mlx(source: Source, *, required: bool) -> Source:
    """Return the model in transformers' layout. Unless that is `required`, an unknown one keeps MLX's."""
    config = Files(source.files).json(CONFIG, dict[str, Any])
    layout = LAYOUTS.get(str(config.get("model_type")))
    setting = next(filter(config.get, _OWN_SETTINGS), None)
    if layout is None or setting:
        kind = f"with {setting!r} set" if setting else f"of the type {config.get('model_type')!r:.40}"
        problem = f"MLX saved it, and apr does not know how MLX changes a model {kind}"
        if required:
            raise UnsupportedError(f"{problem}; start from the model's weights for transformers")
        return source.noting(f"{problem}, so its tensors stay as MLX has them")

    if text := _as_language_model(source, Settings(config), layout):
        source, layout = text, layout._replace(prefixes={_LANGUAGE_MODEL: ""})
    tensors: dict[str, Tensor] = {}
    for name, tensor in _restored(source, layout):
        prefix = next(filter(name.startswith, layout.prefixes), "")
        name = layout.prefixes.get(prefix, "") + name.removeprefix(prefix)
        if tensors.setdefault(name, tensor) is not tensor:
            raise FormatError(f"it has the tensor {name!r} both in MLX's form and in transformers'")
    metadata = replace(source.metadata, custom={**source.metadata.custom, "format": "pt"})
    return replace(source, tensors=tensors, metadata=metadata).noting("undid MLX's layout of the tensors")


def _as_language_model(source: Source, config: Settings, layout: Layout) -> Source | None:
    """Return the source with its language model's config, if that is all that is left and it needs one."""
    name = layout.text_classes.get(str(config.section("text_config").get("model_type")))
    if not (name and all(each.startswith(_LANGUAGE_MODEL) for each in source.tensors)):
        return None
    is_tied = f"{_LANGUAGE_MODEL}lm_head.weight" not in source.tensors
    text = text_settings(config, {}) | {"architectures": [name], "tie_word_embeddings": is_tied}
    return replace(source, files={**source.files, CONFIG: as_json(text)}).noting(
        f"it has no vision encoder, so it is now a {name}"
    )


def _restored(source: Source, layout: Layout) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor with its change undone, in the order of the file."""
    # MLX shifts the norms if and only if it also turns the convolutions' kernels.
    is_shifted = any(
        name.endswith("conv1d.weight") and tensor.shape[-1:] == (1,)
        for name, tensor in source.tensors.items()
    )
    norms = tuple(f".{module}.weight" for module in layout.shifted_norms if is_shifted)
    by_ending = {f".{ending}": change for change in layout.changes for ending in change.sources}
    done = set()
    for name, tensor in source.tensors.items():
        decode = partial(recoded, dtype="F32", place=f"{source.name}: tensor {name!r}")
        tensor = tensor._replace(alias=None, origins=(name,))
        if ending := next(filter(name.endswith, by_ending), None):
            change, stem = by_ending[ending], name.removesuffix(ending)
            if (stem, change) not in done:
                done.add((stem, change))
                yield from _undone(change, stem, source.tensors, decode)
        else:
            yield name, AddOne().backward(tensor, decode) if f".{name}".endswith(norms) else tensor


def _undone(
    change: Change, stem: str, tensors: Mapping[str, Tensor], decode: Decode
) -> Iterator[tuple[str, Tensor]]:
    names = tuple(f"{stem}.{ending}" for ending in change.sources)
    for name in names:
        if name not in tensors:
            raise FormatError(f"it lacks the tensor {name!r}, which MLX saves for such a model")
        if len(tensors[name].shape) != change.axes or not tensors[name].elements:
            found = list(tensors[name].shape)
            raise FormatError(f"tensor {name!r}: MLX gives it {change.axes} axes, found the shape {found}")
    sources = [tensors[name]._replace(alias=None, origins=names) for name in names]
    with located(f"tensor {names[0]!r}"):
        results = change.undo(sources, decode)
    for index, tensor in enumerate(results):
        in_blocks = change.blocks_result and tensor.decodable_type().quantized
        yield f"{stem}.{change.blocks_result if in_blocks else change.result.format(index)}", tensor
