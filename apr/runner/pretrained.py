"""A source's config and tokenizer as transformers' objects. Nothing in the source can make it run code."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from apr.architectures.model_types import RUN_AS
from apr.checkpoints import unpack
from apr.checkpoints.wrappers import unwrapped
from apr.errors import AprError, FormatError, UnsupportedError
from apr.formats.huggingface.config import CONFIG, GENERATION_CONFIG, Files
from apr.mapping.restore import to_hugging_face
from apr.metadata.values import parse_json
from apr.runner.config_folder import config_folder, is_read_by_transformers
from apr.tensors.data import in_memory
from apr.tensors.source import Source
from apr.tokenizers.derived import derived_files

_PROCESSORS = {"preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"}
_VOCABULARIES = ("tokenizer.*", "vocab*", "*.model", "*.spm")
_IN_MEMORY = "/dev/shm"
# Settings with which a config names code or kernels for transformers to fetch and run.
_CODE_SETTINGS = ("auto_map", "custom_pipelines", "attn_implementation", "experts_implementation")
_NO_CODE = "apr runs no code from a file"


class Pretrained(NamedTuple):
    source: Source  # with Hugging Face's names, if it came from GGUF
    config: Any
    tokenizer: Any | None
    generation: Any | None


def read_pretrained(source: Source, advice: str = "", *, as_exported: bool = False) -> Pretrained:
    """Load a source's config and tokenizer. `advice` ends the error for a model that transformers lacks.

    A tokenizer's class may replace the steps in tokenizer.json. `as_exported` keeps a decoder's, as GGUF
    does.
    """
    import transformers

    source.allow_decoding(0)
    source = to_hugging_face(unpack(unwrapped(source)))
    settings = _settings(source, advice)
    if settings["model_type"] not in transformers.CONFIG_MAPPING:
        raise UnsupportedError(
            f"transformers {transformers.__version__} has no model of type "
            f"{settings['model_type']!r:.60}, and {_NO_CODE}{advice}"
        )
    local = {"local_files_only": True, "trust_remote_code": False}
    with _config_folder(source, settings) as folder, translating_errors("its config or tokenizer"):
        config = transformers.AutoConfig.from_pretrained(folder, **local)
        tokenizer = generation = None
        if as_exported and "tokenizer.json" in os.listdir(folder) and not is_encoder(config):
            tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True)
        elif any(fnmatchcase(name, pattern) for name in os.listdir(folder) for pattern in _VOCABULARIES):
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=config, **local)
            tokenizer.name_or_path = source.name
        if GENERATION_CONFIG in source.files:
            generation = transformers.GenerationConfig.from_pretrained(folder, local_files_only=True)
    return Pretrained(source, config, tokenizer, generation)


def is_encoder(config: Any) -> bool:
    import transformers

    return type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    )


def read_processor(source: Source) -> Any:
    import transformers

    source.allow_decoding(0)
    source = unpack(unwrapped(source))
    if not source.files.keys() & _PROCESSORS:
        return None
    with _config_folder(source, _settings(source, "")) as folder, translating_errors("its processor"):
        return transformers.AutoProcessor.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False
        )


def _settings(source: Source, advice: str) -> dict[str, Any]:
    if CONFIG not in source.files:
        raise FormatError(f"it has no {CONFIG} attached: use the model's whole folder{advice}")
    source.allow_decoding(source.files[CONFIG].size)
    settings: dict[str, Any] = without_code(parse_json(source.files[CONFIG].read(), CONFIG))
    if not isinstance(settings, dict) or not isinstance(settings.get("model_type"), str):
        raise FormatError(f"its {CONFIG} names no model_type")
    return settings | {"model_type": RUN_AS.get(settings["model_type"], settings["model_type"])}


def without_code(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if value.get("quantization_config"):
        raise UnsupportedError(
            f"its {CONFIG} asks for another library's quantization: use the original model"
        )
    # configuration_files would send transformers to another config, which has not passed through here.
    unwanted = (*_CODE_SETTINGS, "configuration_files")
    return {
        key: without_code(item) for key, item in value.items() if not any(word in key for word in unwanted)
    }


def _config_folder(source: Source, settings: dict[str, Any]) -> AbstractContextManager[str]:
    files = {path: data for path, data in source.files.items() if is_read_by_transformers(path)}
    source.allow_decoding(sum(data.size for data in files.values()))
    files |= derived_files(Files(source.files))
    files[CONFIG] = in_memory(json.dumps(settings).encode())
    parent = _IN_MEMORY if sys.platform == "linux" and os.access(_IN_MEMORY, os.W_OK) else None
    return config_folder(files, parent, confidential=source.confidential)


@contextmanager
def translating_errors(what: str) -> Iterator[None]:
    """Raise transformers' errors as apr's. `what` names the part of the model that was in use."""
    try:
        yield
    except (AprError, MemoryError):
        raise
    except ImportError as error:
        raise UnsupportedError(f"{what} needs another package: {error}") from error
    except Exception as error:  # transformers and tokenizers raise every type, Exception itself included.
        if isinstance(error, OSError) and error.errno:  # the system's own, such as a full disk
            raise
        if "trust_remote_code" in str(error):
            raise UnsupportedError(f"{what} needs code of its own, and {_NO_CODE}") from None
        raise FormatError(f"transformers cannot use {what}: {str(error)[:400]}") from error
