"""A Hugging Face folder as a source: its weights, sharded or not, with the files beside them attached."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase

from apr.constants import MAX_SHARDS, MAX_TABLE_SIZE, MIB
from apr.errors import AprError, FormatError, check_limit, located
from apr.formats.detect import opener_of
from apr.metadata.card import ModelCard
from apr.metadata.core import Metadata
from apr.metadata.values import parse_json
from apr.storage.local import LocalFile
from apr.tensors.data import Data, file_data
from apr.tensors.names import check_path
from apr.tensors.options import Access
from apr.tensors.shards import ShardName, unsharded
from apr.tensors.source import Source, Tensor

# In order of preference: a folder often holds the same weights in several forms.
WEIGHTS = (("model", ".safetensors"), ("pytorch_model", ".bin"))

ATTACHED = (
    "README.md",
    "LICENSE*",
    "NOTICE*",
    "config*.json",
    "adapter_config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "quantize_config.json",
    "tokenizer*",
    "vocab*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "normalizer.json",
    "tekken.json",
    "bpe.codes",
    "*.tiktoken",
    "modeling_*.py",
    "configuration_*.py",
    "tokenization_*.py",
    "spiece.model",
    "spm.model",
    "sentencepiece*.model",
    "source.spm",
    "target.spm",
    "chat_template.*",
    "additional_chat_templates/*",
    "metadata.gguf",
    # sentence-transformers
    "modules.json",
    "sentence_*_config.json",
    "[0-9]_*/*.json",
    "[0-9]_*/*.safetensors",
)

_LARGEST_README = 4 * MIB
_NAMES_SHOWN = 12


def open_folder(folder: str, access: Access, model_name: str | None = None) -> Source:
    access.keys.check_protection(signed=False, encrypted=False)
    names = sorted(os.listdir(folder))
    weights, listed = _find_weights(folder, names)
    parts = [_open_part(folder, name, access, held=len(weights) == 1) for name in weights]
    tensors = _joined(dict(zip(weights, parts, strict=True)), listed)

    paths, others = attachable(folder)
    attached = {path: LocalFile(os.path.join(folder, path), mmap=False, held=False) for path in paths}
    files = {path: file_data(storage) for path, storage in attached.items()}
    notes = [note for part in parts for note in part.notes]
    if unused := sorted({name for name in others if not name.endswith(".index.json")} - {*weights}):
        notes.append(
            f"not taken from the folder: {', '.join(unused[:_NAMES_SHOWN])}"
            + ", ..." * (len(unused) > _NAMES_SHOWN)
        )
    metadata = parts[0].metadata
    metadata = replace(metadata, model_name=metadata.model_name or model_name or _name_of(folder))
    try:
        metadata = _with_card(metadata, files.get("README.md"))
    except AprError as error:
        notes.append(f"README.md is attached, but gave no model card: {error}")
    return Source(
        name=folder,
        format="huggingface",
        tensors=tensors,
        files=files,
        metadata=metadata,
        storages=[*(storage for part in parts for storage in part.storages), *attached.values()],
        notes=notes,
    )


def _find_weights(folder: str, names: list[str]) -> tuple[list[str], dict[str, str]]:
    """The files of weights, and which of them an index expects each tensor in."""
    others = {unsharded(name) for name in names if name.endswith(".safetensors")}
    only_other = [os.path.splitext(others.pop())] if len(others) == 1 else []
    for stem, suffix in (*WEIGHTS, *only_other):
        if stem + suffix in names:
            return [stem + suffix], {}
        listed = _read_index(folder, index) if (index := f"{stem}{suffix}.index.json") in names else {}
        shards = sorted(set(listed.values())) or _numbered_shards(names, stem + suffix)
        check_limit("the number of shards", len(shards), MAX_SHARDS)
        if missing := [name for name in shards if not os.path.exists(os.path.join(folder, name))]:
            raise FormatError(
                f"{len(missing)} of its {len(shards)} shards are missing: "
                f"{', '.join(missing[:5])}. Download them"
            )
        if shards:
            return shards, listed
    models = [
        name for name in names if name.endswith((".safetensors", ".apr", ".gguf", ".pt", ".pth", ".npz"))
    ]
    advice = f"name one of its files, such as {models[0]}" if models else "is it the right folder?"
    raise FormatError(f"the folder has no model.safetensors or pytorch_model.bin; {advice}")


def _numbered_shards(names: list[str], model: str) -> list[str]:
    """All the shards that the names of those present imply."""
    shards = [shard for name in names if (shard := ShardName.parse(name, any_width=True))]
    series = {shard._replace(number=0) for shard in shards if shard.model == model}
    if len(series) > 1:
        raise FormatError(f"it mixes shards of several models named {model}; remove the stale ones")
    if not series:
        return []
    zeroth = series.pop()
    check_limit("the number of shards", zeroth.total, MAX_SHARDS)
    return [zeroth.sibling(number) for number in range(0 if zeroth in shards else 1, zeroth.total + 1)]


def _read_index(folder: str, name: str) -> dict[str, str]:
    storage = LocalFile(os.path.join(folder, name), mmap=False)
    check_limit(f"the size in bytes of {name}", storage.size, MAX_TABLE_SIZE)
    index = parse_json(storage.read(0, storage.size), name, unique_keys=True)
    listed = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(listed, dict) or not all(isinstance(shard, str) for shard in listed.values()):
        raise FormatError(f"{name} has no weight_map from tensors to files")
    with located(name):
        for shard in set(listed.values()):
            check_path(shard)
    return listed


def _open_part(folder: str, name: str, access: Access, *, held: bool) -> Source:
    storage = LocalFile(os.path.join(folder, name), mmap=access.mmap, held=held)
    with located(name):
        return opener_of(storage, access)(storage, access)


def _joined(parts: dict[str, Source], listed: dict[str, str]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    homes: dict[str, str] = {}
    for file, part in parts.items():
        for name, tensor in part.tensors.items():
            if homes.setdefault(name, file) != file:
                raise FormatError(f"tensor {name!r} is in both {homes[name]} and {file}")
            tensors[name] = tensor
    for name, file in listed.items():
        if name not in tensors:
            raise FormatError(f"its index lists tensor {name!r} in {file}, which does not hold it")
    return tensors


def attachable(folder: str) -> tuple[list[str], list[str]]:
    """The folder's files that go with a model, and the others at its top that are not hidden."""
    paths = []
    for entry in os.scandir(folder):
        if entry.is_dir():
            with suppress(PermissionError):
                paths += [f"{entry.name}/{inner.name}" for inner in os.scandir(entry) if inner.is_file()]
        else:
            paths.append(entry.name)
    taken = [path for path in sorted(paths) if any(fnmatchcase(path, pattern) for pattern in ATTACHED)]
    return taken, [path for path in {*paths} - {*taken} if "/" not in path and not path.startswith(".")]


def _name_of(folder: str) -> str:
    path = os.fsencode(os.path.abspath(folder)).decode(errors="replace")
    cached = re.search(r"/models--([^/]+)/snapshots/[^/]+$", path)
    return cached[1].replace("--", "/") if cached else os.path.basename(path)


def _with_card(metadata: Metadata, readme: Data | None) -> Metadata:
    """The README is what people edit, so it wins over a card in the weights' own metadata."""
    if readme is None:
        return metadata
    check_limit("its size in bytes", readme.size, _LARGEST_README)
    text = readme.read().decode("utf-8-sig", errors="replace")
    model_id = metadata.model_card.model_id if metadata.model_card else metadata.model_name
    return replace(metadata, model_card=ModelCard.from_huggingface(text, model_id or ""))
