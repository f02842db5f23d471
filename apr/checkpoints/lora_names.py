"""Finds the base's tensor for a name in an adapter.

peft names a module as transformers holds it in memory, which is not always how the checkpoint stores it.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

from apr.architectures.model_types import RESPELLINGS
from apr.errors import FormatError, some_of

_EMBEDDING = re.compile(r"(?:.*\.)?(?:embed_tokens|wte|word_embeddings|tok_embeddings|embed_in)\.weight")
_OUTPUT = re.compile(r"(?:.*\.)?(?:lm_head|embed_out)\.(?:weight|bias)")
_TOWER = re.compile(r"(?<![a-z])(?:vision|visual|audio|projector)(?![a-z])")
_RESPELLINGS = [(re.compile(pattern), replacement) for pattern, replacement in RESPELLINGS]


def is_embedding(name: str) -> bool:
    return bool(_EMBEDDING.fullmatch(name))


def is_output(name: str) -> bool:
    return bool(_OUTPUT.fullmatch(name))


def is_in_tower(name: str) -> bool:
    """Return whether a name belongs to the part of a multimodal model that reads images or sound."""
    return bool(_TOWER.search(name))


def is_frozen_copy(name: str) -> bool:
    return name.endswith(".base_layer.weight")


class BaseNames:
    def __init__(self, names: Iterable[str]) -> None:
        self._by_spelling: dict[str, list[str]] = defaultdict(list)
        for name in names:
            self._by_spelling[_respelled(name)].append(name)

    def find(self, name: str) -> str | None:
        candidates = self._by_spelling.get(_respelled(name), [])
        if name in candidates:
            return name
        if len(candidates) > 1:
            raise FormatError(f"it could belong to any of the base's {some_of(candidates)}")
        return candidates[0] if candidates else None

    def require(self, name: str) -> str:
        found = self.find(name)
        if found is None:
            raise FormatError(f"the base has no tensor {name!r}; is the adapter for another model?")
        return found


def _respelled(name: str) -> str:
    for pattern, replacement in _RESPELLINGS:
        name = pattern.sub(replacement, name)
    return name
