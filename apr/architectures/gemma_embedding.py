"""EmbeddingGemma: Gemma 3 with attention in both directions, and two linear layers after the pooling."""

from typing import Any

from apr.architectures.base import refusal
from apr.architectures.gemma3 import Gemma3
from apr.architectures.keys import HEAD, WIDTH
from apr.architectures.pooling import read_pooling
from apr.errors import FormatError, UnsupportedError, located
from apr.formats.huggingface.config import Files, Settings
from apr.formats.huggingface.pipeline import TO_APR, check_linear, read_pipeline
from apr.formats.huggingface.safetensors import open_safetensors
from apr.metadata.gguf_values import Keys, Kind, typed
from apr.storage.base import MemoryStorage
from apr.tensors.options import Access
from apr.tensors.source import Source, Tensor

_BIDIRECTIONAL = "use_bidirectional_attention"


class GemmaEmbedding(Gemma3):
    name = "gemma-embedding"
    classes = ("Gemma3TextModel",)
    defaults = {**Gemma3.defaults, _BIDIRECTIONAL: False}
    fixed = {**Gemma3.fixed, _BIDIRECTIONAL: (True,)}
    restorable = False

    def query_scale(self) -> int:
        return int(self.sizes[HEAD])

    def pooling(self, files: Files) -> int | None:
        return read_pooling(files, may_rank=False, with_dense=True)

    def more_keys(self, keys: dict[str, Any], config: Settings) -> dict[str, Any]:
        if not any(self.sliding):
            raise refusal("layer_types", config.get("layer_types"), "needs a layer with a sliding window")
        return super().more_keys(keys, config) | {"attention.causal": False}

    def finish(self, source: Source, files: Files, keys: Keys, tensors: dict[str, Tensor]) -> None:
        """Add the Dense modules of sentence-transformers. llama.cpp knows them by their place in its list."""
        matrices = [_dense_weight(files, folder) for folder in read_pipeline(files, with_dense=True).dense]
        if not matrices:
            return
        shapes, width = [matrix.shape for matrix in matrices], self.sizes[WIDTH]
        if shapes != [(shapes[0][0], width), (width, shapes[0][0])]:
            raise UnsupportedError(
                f"its Dense modules have the shapes {list(map(list, shapes))}, but llama.cpp runs two, "
                f"of which the second leads back to the width of {width}. {TO_APR}"
            )
        for name, matrix in zip(("dense_2", "dense_3"), matrices, strict=True):
            tensors[f"{name}.weight"] = matrix
            for end, size in zip(("out", "in"), matrix.shape, strict=True):
                keys[f"{self.name}.{name}_feat_{end}"] = typed(Kind.U32, size)


def _dense_weight(files: Files, folder: str) -> Tensor:
    check_linear(files, folder)
    path = f"{folder}/model.safetensors"
    if path not in files.paths:
        raise FormatError(f"its Dense module needs {path!r:.80}")
    with located(path):
        tensors = open_safetensors(MemoryStorage(files.read(path)), Access()).tensors
        matrix = tensors.get("linear.weight")
        if len(tensors) != 1 or matrix is None or len(matrix.shape) != 2 or not matrix.elements:
            raise FormatError(f"expected only the matrix 'linear.weight', found {list(tensors)!r:.80}")
        if not matrix.decodable_type().floating:
            raise UnsupportedError(f"llama.cpp cannot run {matrix.dtype} weights")
        return matrix
