"""A Hugging Face language model as GGUF's keys and tensors."""

from array import array
from typing import Any

from apr.architectures.rope import DIVISORS, export_rope
from apr.architectures.rules import CONTEXT, HEAD, VOCABULARY
from apr.dtypes import GGML_TYPES
from apr.errors import UnsupportedError
from apr.formats.gguf.values import Keys, Kind, typed
from apr.formats.huggingface.config import CONFIG, Files
from apr.mapping import weights
from apr.mapping.hyperparameters import find_architecture, read_sizes, size_keys
from apr.tensors.data import in_memory
from apr.tensors.source import Source, Tensor
from apr.tokenizers.export import tokenizer_keys


def export_model(
    source: Source, files: Files, notes: list[str], *, may_decode: bool
) -> tuple[Keys, dict[str, Tensor]]:
    """Everything that llama.cpp would refuse, or run wrongly, is an error here."""
    architecture, config = find_architecture(files.json(CONFIG, dict[str, Any]))
    named = weights.full_names(source, architecture, notes, tied=bool(config.get("tie_word_embeddings")))
    for name, tensor in named.items():
        dtype = GGML_TYPES.get(tensor.dtype)
        if dtype is None or not (dtype.quantized or (dtype.floating and dtype.block_bytes > 1)):
            raise UnsupportedError(
                f"tensor {name!r}: llama.cpp cannot run {tensor.dtype} weights; use the unquantized model"
            )
    sizes = read_sizes(architecture, config, weights.sizes_in(named, architecture, from_gguf=False), notes)
    tensors = weights.to_gguf(named, architecture, sizes, source.name, notes, may_decode=may_decode)
    own = size_keys(architecture, sizes)
    if architecture.rope:
        rope = export_rope(config, architecture.rope, sizes[HEAD], sizes[CONTEXT], notes)
        own |= rope.keys
        if rope.divisors:
            data = in_memory(array("f", rope.divisors).tobytes())
            tensors[DIVISORS] = Tensor("F32", (len(rope.divisors),), data, exact=True)
    general = {"architecture": architecture.name, "type": "model"}
    if (card := source.metadata.model_card) and card.license:
        general["license"] = card.license
    keys = {f"general.{key}": typed(Kind.STRING, value) for key, value in general.items()}
    keys |= {f"{architecture.name}.{key}": value for key, value in own.items()}
    return keys | tokenizer_keys(files, config, architecture.name, sizes[VOCABULARY], notes), tensors
