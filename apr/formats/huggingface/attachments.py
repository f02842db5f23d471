"""Decides which files beside a Hugging Face model's weights belong to the model."""

import glob
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from apr.errors import FormatError, located
from apr.formats.huggingface.config import CONFIG
from apr.formats.huggingface.weights import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    WEIGHTS,
    json_if_valid,
    named_weights,
    small_file,
)
from apr.storage.folders import Folder
from apr.tensors.data import Data
from apr.tensors.names import check_path
from apr.tensors.shards import unsharded
from apr.tensors.source import Source
from apr.text import LARGEST_LFS_POINTER, refuse_lfs_pointer

MODULES = "modules.json"
PIPELINE_CONFIGS = (MODULES, "sentence_*_config.json", "config_sentence_transformers.json")
_WITH_AUTO_MAP = (
    *(CONFIG, "tokenizer_config.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)
ATTACHED = (
    "README.md",
    *("LICEN[SC]E*", "[Ll]icen[sc]e*", "*[_-]LICENSE*", "COPYING*", "NOTICE*", "Notice*", "USE_POLICY*"),
    *("LICEN[SC]ES/*", "[Ll]icen[sc]es/*"),
    *_WITH_AUTO_MAP,
    *("config*.json", "generation_config.json", "quantize_config.json", "hf_quant_config.json"),
    *(ADAPTER_CONFIG, *ADAPTER_WEIGHTS),
    # transformers' tokenizers read these.
    *("tokenizer*", "tokenizer/*", "vocab*", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("normalizer.json", "tekken.json", "bpe.codes", "*.tiktoken", "tiktoken.model"),
    *("spiece.model", "spm.model", "spm_char.model", "sentencepiece*.model", "source.spm", "target.spm"),
    *("byte_maps.json", "dict.txt", "emoji.json", "entity_vocab.json", "target_vocab.json"),
    *("prophetnet.tokenizer", "word_pronunciation.json", "word_shape.json"),
    *("chat_template.*", "additional_chat_templates/*"),
    *("modeling_*.py", "configuration_*.py", "tokenization_*.py"),
    "metadata.gguf",
    # sentence-transformers reads these.
    *(*PIPELINE_CONFIGS, "[0-9]_*/*.json", "[0-9]_*/*.safetensors"),
)

_MODULES_WITH_WEIGHTS = (
    *("Transformer", "Dense", "LayerNorm", "WeightedLayerPooling", "CNN", "LSTM"),
    *("WordEmbeddings", "StaticEmbedding", "SparseAutoEncoder", "SparseStaticEmbedding"),
)
_MODULE_DEPTH = 3  # A Router has modules of its own.
_RELATIVE_IMPORT = re.compile(rb"^[ \t]*(?:from[ \t]+\.(?:[ \t]+import[ \t]+)?|import[ \t]+\.)(\w+)", re.M)


def attachable(folder: Folder) -> tuple[list[str], list[str]]:
    """Return the folder's files that go with a model, and its other top-level files. Skip hidden ones."""
    paths = []
    for name, is_folder in folder.visible().items():
        if not is_folder:
            paths.append(name)
        else:
            with suppress(PermissionError):
                paths += filter(folder.has_file, (f"{name}/{inner}" for inner in folder.visible(name)))
    taken = {path for path in paths if any(_matches(path, pattern) for pattern in ATTACHED)}
    for module in modules_in(folder):
        taken.update(_module_files(folder, module))
    taken.update(_code_files(folder))
    return sorted(taken), [path for path in {*paths} - taken if "/" not in path]


def named_patterns(folder: Folder) -> list[str]:
    """Return globs for the further files that a model's configs name, so that they can be downloaded."""
    patterns = [f"{glob.escape(path)}/*" for path in modules_in(folder)]
    if any(_named_code(folder)):
        patterns.append("*.py")
    if weights := named_weights(folder):
        patterns.append(glob.escape(weights))
    return patterns


def pipeline_files(files: Mapping[str, Data]) -> dict[str, Data]:
    """Return the attached files that sentence-transformers adds to a model: its modules and configs."""
    patterns = [f"{glob.escape(path)}/*" for path in _module_folders(json_if_valid(files.get(MODULES)))]
    patterns += PIPELINE_CONFIGS if MODULES in files else ()
    return {path: data for path, data in files.items() if any(fnmatchcase(path, each) for each in patterns)}


def check_attachments(source: Source) -> None:
    """Refuse to copy a folder that lacks a part of its model, since the copy would lack it too."""
    if source.format != "huggingface":
        return
    for path, data in source.files.items():
        if data.size <= LARGEST_LFS_POINTER:
            refuse_lfs_pointer(data.read(), path)
    with_weights = {posixpath.dirname(path) for path in source.files if _is_weights(posixpath.basename(path))}
    for path, kind in _module_folders(json_if_valid(source.files.get(MODULES))).items():
        if kind in _MODULES_WITH_WEIGHTS and path not in with_weights:
            raise FormatError(
                f"{MODULES} lists the module {path!r}, but that folder has no {' or '.join(WEIGHTS)}"
            )


def _matches(path: str, pattern: str) -> bool:
    """Match as a shell does, where * stops at a slash: `config*.json` must not take a user's configs/."""
    return path.count("/") == pattern.count("/") and fnmatchcase(path, pattern)


def _is_weights(name: str) -> bool:
    return unsharded(name) in (*WEIGHTS, *ADAPTER_WEIGHTS)


def _document(folder: Folder, name: str) -> Any:
    return json_if_valid(small_file(folder, name))


def _modules(document: Any) -> list[Mapping[str, Any]]:
    return [module for module in document if isinstance(module, dict)] if isinstance(document, list) else []


def _module_folders(document: Any) -> dict[str, str]:
    """Return the subfolders that sentence-transformers' modules.json lists, each with its module's class."""
    folders = {}
    for module in _modules(document):
        if (path := posixpath.normpath(str(module.get("path") or ""))) != ".":
            with located(MODULES):
                check_path(path)
            folders[path] = str(module.get("type")).rpartition(".")[2]
    return folders


def modules_in(folder: Folder) -> dict[str, str]:
    return _module_folders(_document(folder, MODULES))


def _module_files(folder: Folder, module: str, depth: int = _MODULE_DEPTH) -> Iterator[str]:
    """Yield the files in a module's subfolder, except a pickle whose weights are in safetensors too."""
    entries = folder.visible(module)
    for name, is_folder in entries.items():
        if is_folder and depth > 1:
            yield from _module_files(folder, f"{module}/{name}", depth - 1)
        elif not is_folder and not (name == WEIGHTS[1] and WEIGHTS[0] in entries):
            yield f"{module}/{name}"


def _named_code(folder: Folder) -> Iterator[str]:
    """Yield the Python modules whose classes a config's `auto_map` or modules.json names."""
    classes = [module.get("type") for module in _modules(_document(folder, MODULES))]
    for name in _WITH_AUTO_MAP:
        config = _document(folder, name)
        listed = config.get("auto_map") if isinstance(config, dict) else None
        for each in listed.values() if isinstance(listed, dict) else [listed]:
            classes += each if isinstance(each, list) else [each]
    return (named[1] for each in classes if (named := re.fullmatch(r"(\w+)\.\w+", str(each), re.ASCII)))


def _code_files(folder: Folder) -> set[str]:
    """Return the model's own code: the files that its configs name, and those that they import."""
    found, pending = set[str](), list(_named_code(folder))
    while pending:
        name = f"{pending.pop()}.py"
        if name not in found and (code := small_file(folder, name)):
            found.add(name)
            pending += [module.decode() for module in _RELATIVE_IMPORT.findall(code.read())]
    return found
