"""Finding the base of an adapter that becomes a GGUF file. Only its config is needed."""

import os
import re

from apr.checkpoints.lora_config import read_config
from apr.errors import FormatError, located
from apr.formats.huggingface.config import CONFIG, Files
from apr.formats.opening import open_source
from apr.storage.local import LocalFile
from apr.tensors.data import file_data
from apr.tensors.options import Access, Path
from apr.tensors.source import Source

_ADVICE = "give the base model with --base (base=): a folder with its config.json, a file or hf://owner/name"


def open_base(adapter: Source, base: Path | None) -> Source:
    """A source that has the base's config.json, or its GGUF keys."""
    if base is not None:
        return _open(os.fsdecode(base))
    with located(adapter.name):
        config = read_config(Files(adapter.files))
        named = config.base_model_name_or_path
        if os.path.isdir(named):
            return _open(named)
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", named):
            cause = f"its base {named!r:.200} is not here" if named else "it names no base"
            raise FormatError(f"{cause}; {_ADVICE}")
    try:
        return _open(f"hf://{named}" + f"@{config.revision}" * bool(config.revision))
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror}; or {_ADVICE}", error.filename) from error


def _open(name: str) -> Source:
    folder = name
    if name.startswith("hf://") and not name.endswith((".gguf", ".apr")):
        from apr.formats.huggingface.hub import fetch_config

        folder = fetch_config(name)
    elif os.path.basename(name) == CONFIG:
        folder = os.path.dirname(name) or "."
    elif not os.path.isdir(name):
        return open_source(name, Access())
    if not os.path.isfile(path := os.path.join(folder, CONFIG)):
        raise FormatError(f"{name}: it has no {CONFIG}; {_ADVICE}")
    storage = LocalFile(path, mmap=False, held=False)
    return Source(name=name, format="huggingface", files={CONFIG: file_data(storage)}, storages=[storage])
