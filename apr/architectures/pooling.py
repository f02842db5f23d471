"""How sentence-transformers makes one vector of a text's token vectors, in llama.cpp's terms."""

import posixpath
from typing import Any

from apr.errors import FormatError, UnsupportedError
from apr.formats.huggingface.config import Files

POOLING = "pooling_type"
RANK = 4  # the first token, through the classifier

_MODULES = "modules.json"
_POOLING_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}
_FLAG = "pooling_mode_"  # Older versions have a flag for each mode, such as pooling_mode_cls_token.


def read_pooling(files: Files, notes: list[str]) -> int | None:
    """llama.cpp's pooling type, if the model has a Pooling module."""
    if _MODULES not in files.paths:
        return None
    pooling = None
    for module in files.json(_MODULES, list[dict[str, Any]]):
        kind = str(module.get("type")).rpartition(".")[2]
        if kind == "Pooling" and pooling is None:
            path = posixpath.normpath(posixpath.join(str(module.get("path", "")), "config.json"))
            pooling = _pooling_type(files, path, notes)
        elif kind not in ("Transformer", "Normalize"):  # llama.cpp's programs normalize by default.
            raise UnsupportedError(
                f"{_MODULES} lists a {kind!r:.60} module, which llama.cpp cannot run after this model. "
                "Remove it from that file to get the embeddings that come before it"
            )
    notes += _changes_to_text(files)
    return pooling


def _pooling_type(files: Files, path: str, notes: list[str]) -> int:
    if path not in files.paths:
        raise FormatError(f"{_MODULES} lists a Pooling module, but {path!r:.80} is missing")
    config = files.json(path, dict[str, Any])
    flags = {f"{_FLAG}mean_tokens": True} | config
    modes = config.get("pooling_mode") or [
        name.removeprefix(_FLAG).removesuffix("_tokens").removesuffix("_token")
        for name, is_on in flags.items()
        if name.startswith(_FLAG) and is_on
    ]
    mode = str(modes[0] if isinstance(modes, list) and len(modes) == 1 else modes).lower()
    if mode not in _POOLING_TYPES:
        raise UnsupportedError(
            f"{path} pools by {mode!r:.80}, but llama.cpp runs only one of {', '.join(_POOLING_TYPES)}"
        )
    if config.get("include_prompt") is False:
        notes.append("sentence-transformers leaves a prompt's tokens out of its pooling; llama.cpp does not")
    return _POOLING_TYPES[mode]


def _changes_to_text(files: Files) -> list[str]:
    """Notes on what sentence-transformers does to a text before the tokenizer gets it."""
    changes = []
    if files.json("sentence_bert_config.json", dict[str, Any]).get("do_lower_case"):
        changes.append("puts each text in lower case")
    config = files.json("config_sentence_transformers.json", dict[str, Any])
    prompts, default = config.get("prompts"), config.get("default_prompt_name")
    if isinstance(prompts, dict) and isinstance(default, str) and prompts.get(default):
        changes.append(f"starts each text with {prompts[default]!r:.200}")
    return [f"sentence-transformers {change}; do the same before llama.cpp gets it" for change in changes]
