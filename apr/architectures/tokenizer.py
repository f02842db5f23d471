"""Exports a model's tokenizer, with what its family says about it."""

from typing import Any

from apr.architectures import FAMILIES
from apr.architectures.model_types import DEFAULT_TOKENIZER_CLASSES, IGNORING_TOKENIZER_CLASS
from apr.formats.huggingface.config import CONFIG, Files, Settings
from apr.metadata.gguf_values import Keys
from apr.tokenizers.derived import derived_files
from apr.tokenizers.export import export_tokenizer
from apr.tokenizers.reading import TokenizerFiles
from apr.tokenizers.traits import TokenizerTraits


def tokenizer_keys(
    files: Files, model: Settings, architecture: str, size: int, notes: list[str], *, usual_form: bool = False
) -> Keys:
    """Return the tokenizer's GGUF keys, for embeddings of `size` rows. `architecture` is llama.cpp's name.

    With `usual_form`, SentencePiece keeps the form that other tools write and read, although llama.cpp would
    add spaces to it. That is for keys that llama.cpp will not run.
    """
    # A multimodal model keeps some settings outside its language model's section.
    model = Settings(files.json(CONFIG, dict[str, Any]), model.values)
    model_type = str(model.get("model_type"))
    families = [each for each in FAMILIES if each.gguf == architecture]
    family = max(families, key=lambda each: model_type in each.model_types, default=None)
    traits = family.load().tokenizer if family else TokenizerTraits()
    traits = traits._replace(
        ignores_class=model_type.startswith(IGNORING_TOKENIZER_CLASS),
        default_class=DEFAULT_TOKENIZER_CLASSES.get(model_type, traits.default_class),
    )
    files = files.including(derived_files(files))
    return export_tokenizer(TokenizerFiles(files, model, traits, size, notes, usual_form))
