"""Real models for the tests marked `models` and for the benchmarks. They come from the Hugging Face Hub."""

from functools import cache
from pathlib import Path

SMOLLM_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
GPT2 = "openai-community/gpt2"
DISTILGPT2 = "distilbert/distilgpt2"
GRANITE_350M = "ibm-granite/granite-4.0-350m"
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MINILM_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
VIT = "google/vit-base-patch16-224"
WHISPER = "openai/whisper-tiny"


@cache
def model_folder(name):
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.txt", "README.md", "model.safetensors"]
    return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=["[!0-9]*/*"]))
