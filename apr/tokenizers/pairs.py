"""How a reranker's query and document become one input.

llama.cpp fills in the template named "rerank", which holds {query} and {document} and is not Jinja. Without
one, it joins the two texts with the special tokens that the keys name.
"""

import re

from apr.errors import UnsupportedError
from apr.formats.huggingface.config import Files
from apr.formats.huggingface.pipeline import MODEL_CONFIG, TO_APR, read_pipeline
from apr.metadata.gguf_values import Keys, Kind, lookup, typed
from apr.tokenizers.framing import read_frame
from apr.tokenizers.reading import (
    TOKENIZER,
    TOKENIZER_CONFIG,
    TokenizerConfigJson,
    TokenizerJson,
    has,
    steps_of,
)
from apr.tokenizers.special import ID_KEYS
from apr.tokenizers.templates import CHAT_TEMPLATE
from apr.tokenizers.vocabulary import PREFIX

RERANK_TEMPLATE = f"{CHAT_TEMPLATE}.rerank"
OWN_TEMPLATE = "Put its prompt, with {query} and {document} in it, in additional_chat_templates/rerank.jinja"

_TEXTS = {"query": "{query}", "document": "{document}"}
_WITHOUT_TYPES = ("RobertaTokenizer", "XLMRobertaTokenizer", "CamembertTokenizer")
_TAG = r"(\{\{[^{}]*\}\}|\{%[^{}]*%\}|\{#[^{}]*#\})"
# The content of the first message of a role, as the templates of sentence-transformers and vLLM select it.
_MESSAGE = (
    r"""messages *\| *selectattr\(["']role["'], *["'](?:eq|equalto|==)["'], *["'](?P<role>\w+)["']\)"""
    r""" *\| *map\(attribute=["']content["']\) *\| *first"""
    r"""(?: *\| *default\((?P<quote>["'])(?P<default>(?:(?!(?P=quote))[^\\])*)(?P=quote)(?:, *true)?\))?"""
)


def marks_second_text(files: Files, keys: Keys) -> bool:
    """Return whether transformers gives the second text of a pair a token type of its own."""
    config = files.json(TOKENIZER_CONFIG, TokenizerConfigJson)
    class_name = (config.tokenizer_class or "").removesuffix("Fast")
    if config.model_input_names is not None:
        if "token_type_ids" not in config.model_input_names:
            return False
    elif class_name in _WITHOUT_TYPES:
        return False
    if class_name == "BertTokenizer" or TOKENIZER not in files.paths:
        return bool(lookup(keys, f"{PREFIX}model", str) == "bert")
    for step in steps_of(files.json(TOKENIZER, TokenizerJson).post_processor):
        if has(step, type="TemplateProcessing"):
            parts = [
                part for item in step.get("pair", []) if isinstance(item, dict) for part in item.values()
            ]
            return any(isinstance(part, dict) and part.get("type_id") for part in parts)
        if has(step, type="RobertaProcessing"):
            return False
    return True


def check_joining(files: Files, keys: Keys) -> None:
    """Raise unless llama.cpp, without a template, joins the two texts as transformers does."""
    if prompt := read_pipeline(files).prompt:
        raise UnsupportedError(
            f"sentence-transformers starts each query of this reranker with {prompt!r:.200}, and llama.cpp "
            f"does not. {TO_APR}, or remove default_prompt_name from {MODEL_CONFIG} and add it yourself"
        )
    if TOKENIZER not in files.paths:
        return
    between = [
        lookup(keys, PREFIX + ID_KEYS[role], int)
        for role in ("eos", "sep")
        if lookup(keys, f"{PREFIX}add_{role}_token", bool, False)
    ]
    expected = read_frame(files.json(TOKENIZER, TokenizerJson).post_processor, {}).between
    if between != expected:
        raise UnsupportedError(
            f"{TOKENIZER} puts the ids {expected!r:.60} between a reranker's query and document, but "
            f"llama.cpp would put {between}"
        )


def token_ids(keys: Keys, texts: list[str]) -> list[int]:
    """Return the ids of the tokens that a reranker answers with."""
    tokens = lookup(keys, f"{PREFIX}tokens", list)
    if lacking := [text for text in texts if text not in tokens]:
        raise UnsupportedError(f"it is a reranker that answers {lacking[0]!r}, but it has no such token")
    return list(map(tokens.index, texts))


def set_rerank_template(keys: Keys, template: str) -> None:
    if not all(text in template for text in _TEXTS.values()):
        raise UnsupportedError(
            f"its rerank template must hold {{query}} and {{document}}, found {template!r:.200}"
        )
    names = {*lookup(keys, f"{CHAT_TEMPLATE}s", list, []), "rerank"}
    keys[RERANK_TEMPLATE] = typed(Kind.STRING, template)
    keys[f"{CHAT_TEMPLATE}s"] = typed(Kind.STRING, sorted(names))


def chat_template(keys: Keys) -> str:
    return str(lookup(keys, CHAT_TEMPLATE, str, ""))


def takes_pairs(template: str) -> bool:
    """Return whether a chat template selects messages of the roles "query" and "document"."""
    return all(re.search(rf"""role\b[^{{}}\n]{{0,20}}["']{role}["']""", template) for role in _TEXTS)


def as_rerank_template(template: str, prompt: str | None) -> str:
    """Turn a chat template for the roles "query" and "document" into llama.cpp's rerank template.

    The template may only select messages, name them with `set` and print them. `prompt` is the
    system message.
    """
    variables: dict[str, str] = {}

    def value(expression: str) -> str:
        expression = re.sub(r"\n\s*", " ", expression.strip())
        if expression in variables:
            return variables[expression]
        if (message := re.fullmatch(_MESSAGE, expression)) is None:
            raise UnsupportedError(
                f"its chat template has {expression!r:.120}, which llama.cpp's rerank template cannot hold. "
                + OWN_TEMPLATE
            )
        return (_TEXTS | {"system": prompt}).get(message["role"]) or message["default"] or ""

    parts = []
    for part in re.split(_TAG, _without_dropped_whitespace(template)):
        if assignment := re.fullmatch(r"\{%\s*set\s+(\w+)\s*=(.*)%\}", part, re.DOTALL):
            variables[assignment[1]] = value(assignment[2])
        elif part.startswith("{{"):
            parts.append(value(part[2:-2]))
        elif not part.startswith("{#"):
            parts.append(value(part) if re.search(r"\{[{%#]", part) else part)  # Any other tag is refused.
    return "".join(parts)


def _without_dropped_whitespace(template: str) -> str:
    """Apply Jinja's lstrip_blocks and trim_blocks, which transformers sets, and the dashes in its tags."""
    template = re.sub(r"(?m)^[ \t]++(?=\{[%#])|(?<=[%#]\})\n", "", template.removesuffix("\n"))
    template = re.sub(r"(?<!\s)\s*+(\{[{%#])-", r"\1", template)
    return re.sub(r"-([}%#]\})\s*", r"\1", template)
