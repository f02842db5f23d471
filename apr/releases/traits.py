"""What a downloader must know of the model itself: its context, that context's memory, and its prompt."""

import json
import os
import subprocess
import sys
from contextlib import closing
from typing import NamedTuple

from apr.architectures.keys import CONTEXT
from apr.architectures.kv_cache import cache_size
from apr.architectures.uses import use_of
from apr.errors import AprError
from apr.formats.opening import open_source
from apr.mapping.to_gguf import to_gguf
from apr.metadata.gguf_values import Keys, lookup
from apr.tensors.options import Access
from apr.tokenizers.templates import CHAT_TEMPLATE

_USUAL_CONTEXT = 8192
_WORKER = os.path.join(os.path.dirname(__file__), "prompt_worker.py")
_MOST_SECONDS, _LONGEST_PROMPT = 30, 8000


class Traits(NamedTuple):
    """The defaults stand for what is not known, or does not apply."""

    context_length: int = 0
    usual_context: int = 0  # the tokens for which the card gives the memory
    usual_cache: int = 0  # the bytes that llama.cpp keeps for those
    full_cache: int = 0  # and for the whole context length
    has_template: bool | None = None  # None for a model that writes no text
    prompt: str | None = None  # what its chat template makes of a first request


def traits_of(path: str) -> Traits:
    """Read a model's traits from its GGUF keys, or from those that it would get."""
    with closing(open_source(path, Access())) as model:
        try:
            keys = model.gguf_keys or to_gguf(model, may_decode=True).gguf_keys
            length = lookup(keys, f"{lookup(keys, 'general.architecture', str)}.{CONTEXT}", int, 0)
            if use_of(keys) != "model":
                return Traits(length)
            usual, template = min(length, _USUAL_CONTEXT), lookup(keys, CHAT_TEMPLATE, str, "")
            caches = [cache_size(keys, tokens) if model.format == "gguf" else 0 for tokens in (usual, length)]
            return Traits(length, usual, caches[0], caches[1], bool(template), _prompt(template, keys))
        except AprError:  # It is of no family that apr knows, or its keys are not as llama.cpp reads them.
            return Traits()


def _prompt(template: str, keys: Keys) -> str | None:
    """Render the template, or return None. It is a program from a file, so a child process runs it."""
    if not template:
        return None
    tokens, request = lookup(keys, "tokenizer.ggml.tokens", list, []), {"template": template}
    for kind in ("bos", "eos"):
        number = lookup(keys, f"tokenizer.ggml.{kind}_token_id", int, -1)
        request[f"{kind}_token"] = str(tokens[number]) if 0 <= number < len(tokens) else ""
    try:
        output = subprocess.run(
            [sys.executable, "-P", _WORKER],
            input=json.dumps(request).encode(),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            capture_output=True,
            timeout=_MOST_SECONDS,
            check=True,
        ).stdout
    except subprocess.SubprocessError:
        return None
    return output.decode() if b"{prompt}" in output and len(output) <= _LONGEST_PROMPT else None
