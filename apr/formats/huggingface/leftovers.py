"""Finds the files of a folder's old model that must be removed, or a loader would apply them to a new one.

They are known by their exact names, so that a user's own files stay.
"""

import posixpath
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from fnmatch import fnmatchcase

from apr.constants import GGUF_KEYS_FILE
from apr.errors import AprError
from apr.formats.huggingface.attachments import PIPELINE_CONFIGS, attachable, modules_in
from apr.formats.huggingface.config import CONFIG
from apr.formats.huggingface.safetensors import open_safetensors
from apr.formats.huggingface.weights import (
    ADAPTER_WEIGHTS,
    SAFETENSORS,
    WEIGHTS,
    find_weights,
    index_of,
    indexed_shards,
)
from apr.storage.folders import Folder
from apr.storage.switch import final_name
from apr.storage.watch import unwatched
from apr.tensors.options import Access
from apr.tensors.shards import unsharded
from apr.tensors.source import Source, Tensor

INDEX = index_of(SAFETENSORS)
_CONSOLIDATED_CONFIG = "params.json"  # vLLM prefers this format to that of transformers.
_CONSOLIDATED_WEIGHTS = re.compile(r"consolidated[-.0-9of]*\.(pth|safetensors(\.index\.json)?)")
_TEMPLATES = "additional_chat_templates"
_ADAPTER = ("adapter_config.json", *ADAPTER_WEIGHTS)
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tiktoken.model", "tekken.json"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "bpe.codes", "dict.txt", "normalizer.json"),
    *("spiece.model", "spm.model", "spm_char.model", "sentencepiece.model", "sentencepiece.bpe.model"),
    *("source.spm", "target.spm", "target_vocab.json", "vocab-src.json", "vocab-tgt.json"),
    *("entity_vocab.json", "emoji.json", "byte_maps.json", "word_pronunciation.json", "word_shape.json"),
)
_SETTINGS = (
    *(CONFIG, "generation_config.json", _CONSOLIDATED_CONFIG, GGUF_KEYS_FILE),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", "quantize_config.json", "quant_config.json", "hf_quant_config.json"),
    *(*PIPELINE_CONFIGS, "router_config.json"),
    "tokenizer.model.v[0-9]*",
)
_WEIGHTS = (
    *(SAFETENSORS, "pytorch_model.bin", "tf_model.h5", "flax_model.msgpack", "rust_model.ot"),
    *(f"model.{variant}.safetensors" for variant in ("fp16", "bf16", "fp32")),
    *(f"pytorch_model.{variant}.bin" for variant in ("fp16", "bf16", "fp32")),
    *("model.onnx", "model.onnx[._]data", "model.onnx_data_[0-9]"),
)
# sentence-transformers' other backends have their weights in these subfolders.
_EXPORTS = {"onnx": r"model.*\.onnx([._]data(_\d+)?)?", "openvino": r"openvino_model.*\.(xml|bin)"}


def is_written_weights(name: str) -> bool:
    """Tell whether a name is one that apr gives a folder's weights or their index."""
    return name == INDEX or unsharded(final_name(name)) == SAFETENSORS


def _is_pickled_weights(name: str) -> bool:
    return unsharded(name) in WEIGHTS and not is_written_weights(name)


def leftovers(folder: Folder, new: Source, read: Collection[str] | None) -> set[str]:
    """Return the paths that must go when `new` is written, including any that it will overwrite.

    If the folder is converted onto itself, `read` has the paths of the source's files.
    """
    indexed = {name for name in indexed_shards(folder, INDEX) if name.endswith(".safetensors")}
    weights = {name for name in folder.entries() if is_written_weights(name) or name in indexed}
    others = _old_model_files(folder, new)
    if read is None:
        return weights | others
    # It loses only attached files that no longer apply, such as a merged adapter.
    return weights | {path for path in others.intersection(read) if not _is_pickled_weights(path)}


def notes_on_kept_files(folder: Folder, new: Source, written: Collection[str]) -> list[str]:
    """Name the folder's files that go with a model, and that writing `new` neither replaces nor removes."""
    try:
        there, others = attachable(folder)
    except AprError:  # A damaged model can be replaced too.
        return []
    there += filter(_is_pickled_weights, others)
    kept = sorted(set(there).difference(_old_model_files(folder, new), written))
    return [f"already in the folder, and not this model's, so check them: {', '.join(kept)}"] if kept else []


def _old_model_files(folder: Folder, new: Source) -> set[str]:
    names = folder.visible()
    found = set(_ADAPTER).intersection(names)
    has_weights = any(map(_is_weights, names))
    if CONFIG not in new.files:
        # Bare tensors count as new weights for the folder's config, unless they are plainly another model's.
        shapes = _old_shapes(folder)
        if shapes is None or _could_be_same_model(shapes, new.tensors):
            return set(filter(folder.holds_itself, found))
    elif not (has_weights or found or CONFIG in names):
        return set()  # No model is there, so a tokenizer is one that was saved for the new model.
    for module in ("", *_module_folders(folder)):
        found.update(posixpath.join(module, name) for name in _settings_files(folder, module))
        found.update(posixpath.join(module, name) for name in _weights_files(folder, module))
    return set(filter(folder.holds_itself, found))


def _could_be_same_model(old: Mapping[str, tuple[int, ...]], new: Mapping[str, Tensor]) -> bool:
    """Compare shapes and layers. Names may differ: a state dict repeats tied weights and fuses experts."""

    def layers(names: Collection[str]) -> set[str]:
        return {number[1] for name in names if (number := re.search(r"\.(\d+)\.", name))}

    common = old.keys() & new.keys()
    same_shapes = all(old[name] == new[name].shape for name in common)
    return bool(common) and same_shapes and layers(old) == layers(new)


def _settings_files(folder: Folder, module: str) -> Iterator[str]:
    for name in folder.visible(module):
        if name in TOKENIZER_FILES or any(fnmatchcase(name, pattern) for pattern in _SETTINGS):
            yield name
    for name in folder.visible(posixpath.join(module, _TEMPLATES)):
        if name.endswith(".jinja"):
            yield f"{_TEMPLATES}/{name}"


def _weights_files(folder: Folder, module: str) -> Iterator[str]:
    names = folder.visible(module)
    yield from filter(_is_weights, names)
    if _CONSOLIDATED_CONFIG in names:
        yield from (name for name in names if _CONSOLIDATED_WEIGHTS.fullmatch(name))
    for export, pattern in _EXPORTS.items():
        for name in folder.visible(posixpath.join(module, export)):
            if re.fullmatch(pattern, name):
                yield f"{export}/{name}"


def _is_weights(name: str) -> bool:
    model = unsharded(name.removesuffix(".index.json"))
    return any(fnmatchcase(model, pattern) for pattern in _WEIGHTS)


@unwatched()
def _old_shapes(folder: Folder) -> Mapping[str, tuple[int, ...]] | None:
    """Return the shapes of the folder's tensors, or None unless they are in readable safetensors files."""
    shapes: dict[str, tuple[int, ...]] = {}
    try:
        for name in find_weights(folder)[0]:
            with closing(folder.open(name, held=True)) as storage:
                tensors = open_safetensors(storage, Access()).tensors
            shapes |= {key: tensor.shape for key, tensor in tensors.items()}
    except (AprError, OSError):
        return None
    return shapes


@unwatched()
def _module_folders(folder: Folder) -> Collection[str]:
    try:
        return modules_in(folder)
    except (AprError, OSError):  # A damaged model can be replaced too.
        return ()
