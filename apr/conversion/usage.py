"""How to run what a conversion writes: a command for llama.cpp, or else a line of Python."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from apr.errors import AprError
from apr.formats.huggingface.config import CONFIG
from apr.formats.huggingface.weights import ADAPTER_CONFIG, json_if_valid
from apr.metadata.gguf_values import Keys, lookup
from apr.security.keys import Protection
from apr.shell import quoted
from apr.storage.urls import Url, is_url
from apr.tensors.source import Naming, Source
from apr.tensors.target import Target

Usage = Callable[[str], str]
"""Gives the line, for the path or the URL by which the output is opened."""

_EMBEDDER = "SentenceTransformer"


def usage_of(model: Source, target: Target) -> Usage:
    """Return the line for a model that is about to be written. The user fills in words in capitals."""
    keys = _key_arguments(target.options.protection)
    try:
        if target.naming is Naming.GGUF and (command := _llama_cpp_command(model.gguf_keys)):
            return lambda name: command.format(quoted(Url(name).file_name if is_url(name) else name))
        in_apr = _apr_call(model) if target.naming is not Naming.GGUF else None
        in_library = _library_call(model) if target.naming is Naming.HUGGING_FACE else None
    except AprError:  # Its keys or its config are not what a runtime would take.
        in_apr = in_library = None

    def line(name: str) -> str:
        call = None if is_url(name) else in_library  # Only apr reads a URL.
        return (call or in_apr or "import apr; model = apr.load({})").format(repr(name) + keys)

    return line


def _llama_cpp_command(keys: Keys) -> str | None:
    from apr.architectures.uses import SERVER_FLAGS, use_of

    if (use := use_of(keys)) == "lora":
        return "llama-server -m BASE.gguf --lora {}"
    if "clip.vision.block_count" in keys:
        return "llama-server -m MODEL.gguf --mmproj {}"
    return " ".join(["llama-server -m {}", *SERVER_FLAGS[use]]) if use else None


def _apr_call(model: Source) -> str | None:
    """Return the call by which apr builds the model, if it is whole and needs no code of its own."""
    if model.holds_estimator:
        return "import apr.sklearn; model = apr.sklearn.load({})"
    config = _config(model)
    if model.naming is Naming.GGUF or "auto_map" in config:
        from apr.architectures.loader import without_prefix
        from apr.mapping.families import family_of_config, family_of_keys

        try:  # transformers has the code of every family that apr knows.
            if model.naming is Naming.GGUF:
                name = lookup(model.gguf_keys, "general.architecture", str)
                family_of_keys(name, without_prefix(model.gguf_keys, name))
            else:
                family_of_config(config)
        except AprError:
            return None
    elif "model_type" not in config or _is_adapter(model):
        return None
    if _pipeline_class(model) == _EMBEDDER:
        return "import apr.torch; model = apr.torch.sentence_transformer({})"
    return "import apr.torch; model, tokenizer = apr.torch.from_pretrained({})"


def _library_call(model: Source) -> str | None:
    """Return the call by which Hugging Face's own libraries load the model's folder."""
    config = _config(model)
    if _is_adapter(model):
        return "import peft; model = peft.PeftModel.from_pretrained(BASE_MODEL, {})"
    if pipeline := _pipeline_class(model):
        return f"import sentence_transformers; model = sentence_transformers.{pipeline}({{}})"
    if "model_type" not in config:
        return None
    return f"import transformers; model = transformers.{_class_name(config)}.from_pretrained({{}})"


def _class_name(config: Mapping[str, Any]) -> str:
    """Return the class of transformers that loads the model with its head. It is always a plain word."""
    listed, own_code = config.get("architectures"), config.get("auto_map")
    name = str(listed[0]) if isinstance(listed, list) and listed else ""
    if name.endswith(("ForCausalLM", "LMHeadModel")):
        return "AutoModelForCausalLM"
    if isinstance(own_code, dict):
        name = next((auto for auto, code in own_code.items() if str(code).endswith(f".{name}")), "")
    return name if re.fullmatch(r"[A-Z]\w*", name, re.ASCII) else "AutoModel"


def _pipeline_class(model: Source) -> str | None:
    """Return the class of sentence-transformers that saved the model, if one did."""
    if "modules.json" not in model.files:
        return None
    name = _config(model, "config_sentence_transformers.json").get("model_type")
    return str(name) if name in ("CrossEncoder", "SparseEncoder") else _EMBEDDER


def _config(model: Source, path: str = CONFIG) -> Mapping[str, Any]:
    config = json_if_valid(model.files.get(path))
    return config if isinstance(config, dict) else {}


def _is_adapter(model: Source) -> bool:
    return ADAPTER_CONFIG in model.files and all(name.startswith("base_model.") for name in model.tensors)


def _key_arguments(protection: Protection) -> str:
    arguments = ", trust='SIGNER.pub'" if protection.signer else ""
    if protection.recipients:
        return f"{arguments}, identity='IDENTITY.key'"
    return f"{arguments}, password=PASSWORD" if protection.encrypts else arguments
