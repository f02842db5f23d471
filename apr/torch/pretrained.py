"""A transformers model, its tokenizer and its processor, or a SentenceTransformer, from one file."""

from typing import Any, Unpack

import torch

from apr.errors import located, needs_extra, plain_memory_errors
from apr.runner.pretrained import read_pretrained, read_processor
from apr.tensors.options import Access, OpenOptions, Readable
from apr.torch.state_dict import open_tensors

_ADVICE = ". Or build the model yourself and call load_model"


@plain_memory_errors()
def from_pretrained(
    source: Readable,
    *,
    model_class: type | None = None,
    dtype: torch.dtype | str = "float32",
    activations: str = "float32",
    **options: Unpack[OpenOptions],
) -> tuple[Any, Any]:
    """Return a file's transformers model, ready to run, and its tokenizer if it has one.

    `model_class` is a model's class or an Auto class, such as `transformers.AutoModel`. The default is the
    one that config.json names, or the bare model's if the file was saved without that one's head.
    Weights are placed as `load_model` places them, and `dtype` is that of the rest of the model. Only code
    that comes with transformers is run, and no weights are written to disk.
    """
    with needs_extra("torch", "from_pretrained"):
        from apr.torch.building import BuildOptions, build_model

    building = BuildOptions.of(model_class, dtype, activations, options)
    with open_tensors(source, building.access) as opened, located(opened.name):
        opened, config, tokenizer, generation = read_pretrained(opened, _ADVICE)
        model = build_model(opened, config, building)
    if generation is not None and model.can_generate():
        model.generation_config = generation
    return model, tokenizer


@plain_memory_errors()
def sentence_transformer(
    source: Readable,
    *,
    dtype: torch.dtype | str = "float32",
    activations: str = "float32",
    **options: Unpack[OpenOptions],
) -> Any:
    """Return a SentenceTransformer on the CPU, whose model is loaded as `from_pretrained` loads one.

    It has the file's pooling, further layers and prompts. Only code that comes with the libraries is run.
    """
    with needs_extra("sentence-transformers", "sentence_transformer"):
        from apr.torch.building import BuildOptions
        from apr.torch.sentences import build_sentence_transformer

    building = BuildOptions.of(None, dtype, activations, options)
    with open_tensors(source, building.access) as opened, located(opened.name):
        opened, config, _, _ = read_pretrained(opened)
        return build_sentence_transformer(opened, config, building)


def load_processor(source: Readable, **options: Unpack[OpenOptions]) -> Any:
    """Return transformers' AutoProcessor for a model's images or audio, or None if the file has none."""
    with needs_extra("torch", "load_processor"):
        import transformers  # noqa: F401

    with open_tensors(source, Access.of(options)) as opened, located(opened.name):
        return read_processor(opened)
