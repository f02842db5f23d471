"""GGUF's keys as a model's metadata, and back."""

from dataclasses import replace

from apr.constants import KIB, MAX_NAME_BYTES
from apr.errors import FormatError, located
from apr.formats.gguf.split import SPLIT_COUNT
from apr.formats.gguf.values import Keys, Kind, inferred, lookup, typed
from apr.metadata.clock import as_iso
from apr.metadata.core import Metadata
from apr.metadata.values import check_stored, parse_json

_REST = "apr.metadata"  # as JSON, whatever GGUF has no type for
_FIELDS = {"model_name": "general.name", "description": "general.description"}
_LARGEST_SHOWN = 32 * KIB


def metadata_of(keys: Keys) -> Metadata:
    """Every key goes in `custom`, but for vocabularies and the like, which stay in the attached keys."""
    rest = parse_json(lookup(keys, _REST, str), _REST) if _REST in keys else {}
    if not isinstance(rest, dict):
        raise FormatError(f"{_REST} must hold a JSON object, found {rest!r:.60}")
    with located(_REST):
        metadata = Metadata.from_dict(check_stored(rest, ""))
    shown = {}
    for name, stored in keys.items():
        if name != _REST and (stored.length is None or len(stored.stored) <= _LARGEST_SHOWN):
            value = stored.decode()
            if bytes not in map(type, value if isinstance(value, list) else [value]):
                shown[name] = value
    fields = {field: shown.pop(name) for field, name in _FIELDS.items() if isinstance(shown.get(name), str)}
    return replace(metadata, custom=shown | metadata.custom, **fields)


def with_metadata(keys: Keys, metadata: Metadata) -> Keys:
    """The keys with what the metadata adds or changes. A changed key keeps its type where it can."""
    rest = metadata.to_dict()
    # The stamps describe a file, not the model. Without them, equal models give equal GGUF files.
    rest.pop("aprender_version", None)
    if rest.get("model_card", {}).get("created_at") == as_iso(rest.pop("created_at", "")) != "":
        rest["model_card"]["created_at"] = ""
    values = rest.pop("custom", {}) | {
        name: rest.pop(field) for field, name in _FIELDS.items() if field in rest
    }
    result = {name: value for name, value in keys.items() if name != _REST}
    for name, value in sorted(values.items()):
        old = result.get(name)
        if old and repr(old.decode()) == repr(value):  # As text, NaN equals itself and 1 is not True.
            continue
        new = inferred(value, old) if _can_be_key(name) else None
        if new and (new.length is None or old or len(new.stored) <= _LARGEST_SHOWN):
            result[name] = new
        else:
            rest.setdefault("custom", {})[name] = value
    if rest:
        import json

        result[_REST] = typed(Kind.STRING, json.dumps(rest, ensure_ascii=False, sort_keys=True))
    return result


def _can_be_key(name: str) -> bool:
    return name not in (_REST, SPLIT_COUNT) and 0 < len(name.encode()) <= MAX_NAME_BYTES
