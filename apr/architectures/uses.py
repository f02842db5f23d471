"""What llama.cpp takes a GGUF file as, which decides how it is run."""

from apr.architectures.pooling import POOLING, RANK
from apr.metadata.gguf_values import Keys, lookup

SERVER_FLAGS = {  # what llama-server needs for each use
    "model": (),
    "embedding": ("--embedding",),
    "encoder": ("--embedding", "--pooling", "mean"),  # Its file names no pooling.
    "reranking": ("--reranking",),
    "lora": (),
}


def use_of(keys: Keys) -> str | None:
    """Return a key of SERVER_FLAGS for a file with these keys, or None if llama.cpp cannot run it."""
    architecture = lookup(keys, "general.architecture", str, None)
    if lookup(keys, "general.type", str, None) == "adapter":
        return "lora"
    if f"{architecture}.block_count" not in keys:
        return None
    if pooling := lookup(keys, f"{architecture}.{POOLING}", int, 0):
        return "reranking" if pooling == RANK else "embedding"
    return "model" if lookup(keys, f"{architecture}.attention.causal", bool, True) else "encoder"
