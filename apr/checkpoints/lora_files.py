"""A merged model's attached files: the adapter's tokenizer and modules, and a config that fits."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from apr.errors import FormatError, UnsupportedError, located
from apr.formats.huggingface.attachments import pipeline_files
from apr.formats.huggingface.config import CONFIG, GENERATION_CONFIG, Files, Settings, as_json
from apr.tensors.data import Data
from apr.tensors.source import Source
from apr.tokenizers.reading import TOKENIZER_CONFIG, TokenizerConfigJson, TokenizerJson

_VOCABULARIES = ("tokenizer.json", "*.model", "vocab*", "tekken.json", "*.tiktoken")
_TEMPLATES = ("chat_template.*", "additional_chat_templates/*")
_TOKENIZER = (*_VOCABULARIES, TOKENIZER_CONFIG, "merges.txt", "added_tokens.json", "special_tokens_map.json")
TOKENIZER_FILES = (*_TOKENIZER, *_TEMPLATES)


def tokenizer_files(files: Mapping[str, Data]) -> dict[str, Data]:
    """Return the tokenizer's files and the chat templates."""
    return _matching(files, TOKENIZER_FILES)


def changes_tokens(files: Mapping[str, Data]) -> bool:
    """Return whether an adapter's files can change the tokens, or those at which a reply ends."""
    return bool(tokenizer_files(files)) or GENERATION_CONFIG in files


def has_vocabulary(files: Mapping[str, Data]) -> bool:
    return bool(_matching(files, _VOCABULARIES))


def templates(files: Mapping[str, Data]) -> set[str]:
    """Return the text of every chat template, whether it is in its own file or in the config."""
    reader = Files(files)
    found = [
        reader.json(path, dict[str, Any]).get("chat_template")
        if path.endswith(".json")
        else reader.text(path)
        for path in _matching(files, _TEMPLATES)
    ]
    return {str(text).strip() for text in found or [_template_in_config(files)] if text}


def with_tokenizer(base: Mapping[str, Data], adapter: Mapping[str, Data]) -> dict[str, Data]:
    """Replace the base's tokenizer by the adapter's, but keep its chat template if the adapter has none."""
    stale = _matching(base, _TOKENIZER) if has_vocabulary(adapter) else {}
    files = tokenizer_files(adapter)
    if _matching(adapter, _TEMPLATES) or _template_in_config(adapter):
        stale |= _matching(base, _TEMPLATES)
    elif TOKENIZER_CONFIG in (stale | files) and (template := _template_in_config(base)):
        config = Files(files).json(TOKENIZER_CONFIG, dict[str, Any])
        files[TOKENIZER_CONFIG] = as_json(config | {"chat_template": template})
    return {path: data for path, data in base.items() if path not in stale} | files


def with_pipeline(base: Mapping[str, Data], adapters: Sequence[Source]) -> Mapping[str, Data]:
    """Replace the base's sentence-transformers modules (pooling, prompts, layers) by the adapters'."""
    own, chosen = pipeline_files(base), None
    for adapter in adapters:
        if (found := pipeline_files(adapter.files)) and not same_files(found, own):
            if chosen and not same_files(found, chosen):
                raise UnsupportedError(
                    f"{adapter.name} and an earlier adapter each have their own modules.json and modules, "
                    "and only one set could be kept"
                )
            chosen = found
    return {path: data for path, data in base.items() if path not in own} | chosen if chosen else base


def same_files(one: Mapping[str, Data], other: Mapping[str, Data]) -> bool:
    return one.keys() == other.keys() and all(
        data is other[path] or (data.size == other[path].size and data.read() == other[path].read())
        for path, data in one.items()
    )


def with_settings(files: Mapping[str, Data], settings: Mapping[str, Any]) -> Mapping[str, Data]:
    """Return the files with these settings of the language model changed in config.json, if any."""
    if CONFIG not in files or not settings:
        return files
    config = Files(files).json(CONFIG, dict[str, Any])
    if isinstance(text := config.get("text_config"), dict):
        text |= settings
        settings = {name: value for name, value in settings.items() if name != "vocab_size" or name in config}
    return {**files, CONFIG: as_json(config | dict(settings))}


def _template_in_config(files: Mapping[str, Data]) -> Any:
    return Files(files).json(TOKENIZER_CONFIG, dict[str, Any]).get("chat_template")


def _matching(files: Mapping[str, Data], patterns: tuple[str, ...]) -> dict[str, Data]:
    """Return the files that match any of the globs. As in a shell, a star matches no slash."""
    return {
        path: data
        for path, data in files.items()
        if any(fnmatchcase(path, each) and path.count("/") == each.count("/") for each in patterns)
    }


def with_tuned_tokenizer(
    base: Mapping[str, Data], adapters: Sequence[Source], notes: list[str]
) -> Mapping[str, Data]:
    """Return the base's files, with the tokenizer that the adapters were trained with."""
    own = tokenizer_files(base)
    candidates = [each for each in adapters if tokenizer_files(each.files) not in ({}, own)]
    if len(candidates) > 1:
        original = _traits(base)
        traits = [_traits(with_tokenizer(base, each.files)) for each in candidates]
        changes = [(each, found) for each, found in zip(candidates, traits, strict=True) if found != original]
        for other, found in changes[1:]:
            if found != changes[0][1]:
                raise UnsupportedError(
                    f"{changes[0][0].name} and {other.name} have different tokens, end tokens or chat "
                    "templates, and only one could be kept; remove the tokenizer's files from the other"
                )
        candidates = [each for each, _ in changes] or candidates
    if not candidates:
        return base
    source = candidates[-1]
    files = with_tokenizer(base, source.files)
    notes.append(f"took from {source.name}: {', '.join(tokenizer_files(source.files))}")
    if dropped := [path for path in base if path not in files]:
        notes.append(f"left out the rest of the base's tokenizer: {', '.join(dropped)}")
    with located(source.name):
        end = _end_token(Files(files))
        is_new = end and end != _end_token(Files(base))
        if is_new and "tokenizer.json" in files and end not in _ids(Files(files)):
            raise FormatError(f"its tokenizer ends a text with {end!r:.60}, which is not among its tokens")
    return files


def with_end_tokens(
    files: Mapping[str, Data], adapters: Sequence[Source], notes: list[str]
) -> Mapping[str, Data]:
    """Add the adapters' end tokens to `eos_token_id`, which `generate` reads in place of the tokenizer's."""
    reader, ends = Files(files), list[Any]()
    if any(tokenizer_files(adapter.files) for adapter in adapters):
        # A token that has no id here is SentencePiece's own, which the configs name already.
        ends.append(_ids(reader).get(_end_token(reader) or ""))
    for adapter in adapters:
        with located(adapter.name):
            ends += _configured_ends(Files(adapter.files).json(GENERATION_CONFIG, dict[str, Any]))
    path = GENERATION_CONFIG if GENERATION_CONFIG in files else CONFIG
    config = reader.json(path, dict[str, Any])
    old = _configured_ends(config)
    new = [end for end in dict.fromkeys(ends) if end not in (None, *old)]
    if not new or path not in files:
        return files
    ends = new + old
    notes.append(f"a reply now also ends at the ids {new}, which {path} lacked")
    return {**files, path: as_json(config | {"eos_token_id": ends if len(ends) > 1 else ends[0]})}


def _configured_ends(config: Mapping[str, Any]) -> list[float]:
    settings = Settings(config)
    ends = settings.get("eos_token_id", settings.section("text_config").get("eos_token_id"))
    return [end for end in (ends if isinstance(ends, list) else [ends]) if isinstance(end, int | float)]


def _traits(files: Mapping[str, Data]) -> tuple[object, ...]:
    """Return what tuning can change in a tokenizer. It is equal for two copies, whoever saved them."""
    return _ids(Files(files)), _end_token(Files(files)), templates(files)


def _end_token(files: Files) -> str | None:
    for path in (TOKENIZER_CONFIG, "special_tokens_map.json"):
        token = files.json(path, dict[str, Any]).get("eos_token")
        if token := token.get("content") if isinstance(token, dict) else token:
            return str(token)
    return None


def _ids(files: Files) -> dict[str, int]:
    """Return the ids of the tokens in the tokenizer's JSON files, which include every added token."""
    tokenizer = files.json("tokenizer.json", TokenizerJson)
    vocab = tokenizer.model.vocab or files.json("vocab.json", dict[str, int])
    ids = vocab if isinstance(vocab, dict) else {piece: number for number, (piece, _) in enumerate(vocab)}
    ids |= files.json("added_tokens.json", dict[str, int])
    decoder = files.json(TOKENIZER_CONFIG, TokenizerConfigJson).added_tokens_decoder or {}
    ids |= {token.content: number for number, token in decoder.items()}
    return ids | {token.content: token.id for token in tokenizer.added_tokens}
