"""A transformers model and its tokenizer from one file."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Unpack

import torch

from apr.constants import GGUF_KEYS_FILE
from apr.errors import AprError, FormatError, UnsupportedError, located, needs_extra
from apr.formats.huggingface.config import CONFIG
from apr.mapping.restore import to_hugging_face
from apr.metadata.values import parse_json
from apr.tensors.names import check_path
from apr.tensors.options import Access, OpenOptions, Readable
from apr.tensors.source import Source
from apr.torch.loading import name_list
from apr.torch.modules import place, tied_slots
from apr.torch.state_dict import float_type, open_tensors, read_weights
from apr.torch.weight import ReadOnlyWeight

_GENERATION = "generation_config.json"
_VOCABULARIES = ("tokenizer.*", "vocab*", "*.model", "*.spm")
_DATA_SUFFIXES = (".json", ".txt", ".jinja", ".model", ".spm", ".codes", ".tiktoken")  # no code, no pickles
_IN_MEMORY = "/dev/shm"
# Settings with which a config names code or kernels for transformers to fetch and run.
_CODE_SETTINGS = ("auto_map", "custom_pipelines", "attn_implementation", "experts_implementation")
_NO_CODE = "apr runs no code from a file: build the model yourself and call load_model"


def from_pretrained(
    source: Readable, *, dtype: torch.dtype | str = "float32", **options: Unpack[OpenOptions]
) -> tuple[Any, Any]:
    """The transformers model that a file's config.json names, ready to run, and its tokenizer or None.

    Weights are placed as `load_model` places them, and `dtype` is that of the rest of the model. Only code
    that comes with transformers is run, and no weights are written to disk.
    """
    with needs_extra("torch", "from_pretrained"):
        import transformers

    access, torch_dtype = Access.of(options), getattr(torch, str(float_type(dtype).numpy))
    with open_tensors(source, access) as opened, located(opened.name):
        opened.allow_decoding(0)
        if GGUF_KEYS_FILE in opened.files and CONFIG not in opened.files:
            opened = to_hugging_face(opened)
        settings = _settings(opened)
        if settings["model_type"] not in transformers.CONFIG_MAPPING:
            raise UnsupportedError(
                f"transformers {transformers.__version__} has no model of type "
                f"{settings['model_type']!r:.60}, and {_NO_CODE}"
            )
        local = {"local_files_only": True, "trust_remote_code": False}
        with _config_folder(opened, settings) as folder, _translating_errors("its config or tokenizer"):
            config = transformers.AutoConfig.from_pretrained(folder, **local)
            tokenizer = generation = None
            if any(fnmatchcase(name, pattern) for name in os.listdir(folder) for pattern in _VOCABULARIES):
                tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=config, **local)
                tokenizer.name_or_path = opened.name
            if _GENERATION in opened.files:
                generation = transformers.GenerationConfig.from_pretrained(folder, local_files_only=True)
        model = _build(transformers, config, read_weights(opened, opened.tensors, access), torch_dtype)
    model.name_or_path = model.config.name_or_path = opened.name
    if generation is not None and model.can_generate():
        model.generation_config = generation
    return model, tokenizer


def _settings(source: Source) -> dict[str, Any]:
    if CONFIG not in source.files:
        raise FormatError(
            f"it has no {CONFIG} attached: convert the model's whole folder, or build the model and call "
            "load_model"
        )
    source.allow_decoding(source.files[CONFIG].size)
    settings: dict[str, Any] = _without_code(parse_json(source.files[CONFIG].read(), CONFIG))
    if not isinstance(settings, dict) or not isinstance(settings.get("model_type"), str):
        raise FormatError(f"its {CONFIG} names no model_type")
    return settings


def _without_code(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if value.get("quantization_config"):
        raise UnsupportedError(
            f"its {CONFIG} asks for another library's quantization: use the original model"
        )
    # configuration_files would send transformers to another config, which has not passed through here.
    unwanted = (*_CODE_SETTINGS, "configuration_files")
    return {key: _without_code(item) for key, item in value.items() if not any(map(key.count, unwanted))}


@contextmanager
def _config_folder(source: Source, settings: dict[str, Any]) -> Iterator[str]:
    """A private folder of the config and the tokenizer's files, which transformers reads only by path."""
    files = {path: data for path, data in source.files.items() if path.endswith(_DATA_SUFFIXES)}
    source.allow_decoding(sum(data.size for data in files.values()))
    parent = _IN_MEMORY if os.access(_IN_MEMORY, os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="apr-", dir=parent) as folder:
        for path, data in files.items():
            check_path(path)
            file = Path(folder, path)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data.read())
        Path(folder, CONFIG).write_text(json.dumps(settings))
        yield folder


@contextmanager
def _translating_errors(what: str) -> Iterator[None]:
    try:
        yield
    except (AprError, MemoryError):
        raise
    except ImportError as error:
        raise UnsupportedError(f"{what} needs another package: {error}") from error
    except Exception as error:  # transformers and tokenizers raise every type, Exception itself included.
        if "trust_remote_code" in str(error):
            raise UnsupportedError(f"{what} needs code of its own, and {_NO_CODE}") from None
        raise FormatError(f"transformers cannot use {what}: {str(error)[:400]}") from error


def _build(transformers: Any, config: Any, weights: dict[str, torch.Tensor], dtype: torch.dtype) -> Any:
    """transformers renames and ties the weights and computes the buffers. Quantized weights stay so."""
    with _translating_errors("its config and weights"):
        model, report = _model_class(transformers, config).from_pretrained(
            None,
            config=config,
            state_dict=weights,
            dtype=dtype,
            use_kernels=False,
            local_files_only=True,
            ignore_mismatched_sizes=True,  # to name them below
            output_loading_info=True,
        )
    for name, found, expected in sorted(report["mismatched_keys"]):
        raise FormatError(
            f"tensor {name!r}: its config needs the shape {tuple(expected)}, found {tuple(found)}"
        )
    if missing := sorted(report["missing_keys"]):
        raise FormatError(f"{type(model).__name__} needs tensors that it lacks: {name_list(missing)}")
    for slots in tied_slots(model):
        if isinstance(slots[0].tensor, ReadOnlyWeight):
            place(slots[0].tensor, slots)
    return model


def _model_class(transformers: Any, config: Any) -> Any:
    if not config.architectures:
        return transformers.MODEL_MAPPING[type(config)]
    name = config.architectures[0]
    found = getattr(transformers, name, None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise UnsupportedError(
            f"transformers has no model class {name!r:.60}: build the model yourself and call load_model"
        )
    return found
