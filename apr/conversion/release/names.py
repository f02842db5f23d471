"""What a release calls its model: in file names, by GGUF's naming convention, and on the Hub."""

import os
import re
from typing import NamedTuple

from apr.constants import GGUF_KEYS_FILE
from apr.formats.gguf.header import read_keys
from apr.formats.gguf.values import Keys, Kind
from apr.formats.huggingface.config import Files
from apr.mapping.model_names import name_keys, rounded_count
from apr.mapping.provenance import provenance_keys, restored_card
from apr.metadata.card import ModelCard
from apr.tensors.shards import unsharded
from apr.tensors.source import Source

_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]{0,95}/[A-Za-z0-9][\w.-]{0,95}", re.ASCII)
_LONGEST_STEM = 150  # in bytes, which leaves room for a prefix, a type and shard numbers


class ModelNames(NamedTuple):
    stem: str  # how each file's name starts
    hub_id: str | None
    origin: str  # the source as the public may see it: an address on the Hub, or a name without its folder
    card: ModelCard | None


def identify(source: Source, mapped: Source, origin: str) -> ModelNames:
    """`origin` is the source as it was given."""
    own_keys = read_keys(source.files[GGUF_KEYS_FILE]) if GGUF_KEYS_FILE in source.files else {}
    card = restored_card(own_keys, source) if own_keys else source.metadata.model_card
    stored = {name: tensor for name, tensor in mapped.tensors.items() if not tensor.alias}
    keys = read_keys(mapped.files[GGUF_KEYS_FILE]) if GGUF_KEYS_FILE in mapped.files else {}
    keys = keys or provenance_keys(source, Files(source.files), stored, [])

    file_name = _last_part(os.path.abspath(source.name))
    public, names = file_name, [card.model_id if card else None, source.metadata.model_name]
    if origin.startswith("hf://") and not origin.startswith("hf://buckets/"):
        from apr.formats.huggingface.hub import parse_address

        address = parse_address(origin)
        public, names = origin, [address.repo] if address.type == "model" else names
    hub_id = next((name for name in names if name and _HUB_ID.fullmatch(name)), None)
    if hub_id and source.format == "huggingface" and "/snapshots/" in source.name and public != origin:
        public = f"hf://{hub_id}"  # A folder in the Hub's cache is named after a commit.
    weights = sum(tensor.elements for tensor in stored.values())
    return ModelNames(_stem(keys, weights, unsharded(file_name)), hub_id, public, card)


def _stem(keys: Keys, weights: int, file_name: str) -> str:
    """BASENAME-SIZE-FINETUNE-VERSION, with the model's whole name if the keys give no base name."""
    texts = {
        name.removeprefix("general."): value.decode()
        for name, value in keys.items()
        if name.startswith("general.") and value.kind is Kind.STRING and value.length is None
    }
    parts = {name: text for name, text in texts.items() if isinstance(text, str) and _clean(text)}
    if "basename" not in parts:
        name = _last_part(parts.get("name", "")) or file_name.rpartition(".")[0] or file_name
        implied = name_keys(_clean(name), weights)
        parts |= implied if "basename" in implied else {"basename": implied.get("name", name)}
    parts.setdefault("size_label", rounded_count(weights))
    parts["basename"] = _clean(parts["basename"]) or "model"
    words = (_clean(parts.get(name, "")) for name in ("basename", "size_label", "finetune", "version"))
    return _clean("-".join(words).encode()[:_LONGEST_STEM].decode(errors="ignore"))


def _last_part(path: str) -> str:
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def _clean(text: str) -> str:
    """Only letters, digits, dots, dashes and underscores, which are safe in a path, a shell and Markdown."""
    return re.sub(r"[^\w.]+", "-", text).strip("-._")
