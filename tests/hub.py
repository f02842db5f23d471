"""Real models for the tests marked `models` and for the benchmarks. They come from the Hugging Face Hub."""

from functools import cache
from pathlib import Path

import pytest

SMOLLM_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
GPT2 = "openai-community/gpt2"
DISTILGPT2 = "distilbert/distilgpt2"
GRANITE_350M = "ibm-granite/granite-4.0-350m"
GRANITE_EMBEDDING = "ibm-granite/granite-embedding-small-english-r2"
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
OLMO_1B = "allenai/OLMo-2-0425-1B-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MINILM_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
VIT = "google/vit-base-patch16-224"
WHISPER = "openai/whisper-tiny"


@cache
def model_folder(name):
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.jinja", "*.txt", "README.md", "model.safetensors", "model-*.safetensors"]
    return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=["[!0-9]*/*"]))


@cache
def _is_missing(name):
    """Some mirrors of the Hub lack SmolLM2. Any other failure to fetch a model is an error."""
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    try:
        model_folder(name)
    except LocalEntryNotFoundError as error:
        cause = error.__cause__
        if name == SMOLLM_135M and isinstance(cause, HfHubHTTPError) and cause.response.status_code == 404:
            return True
        raise
    return False


def skip_if_missing(name):
    if _is_missing(name):
        pytest.skip(f"the Hub does not serve {name}")


def small_model(stand_in):
    """SmolLM2-135M, which the manual's examples use, or `stand_in` where the Hub does not serve it."""
    return stand_in if _is_missing(SMOLLM_135M) else SMOLLM_135M
