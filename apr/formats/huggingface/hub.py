"""Fetching `hf://owner/name[@revision][/file]` into Hugging Face's cache, and no more than is needed."""

import errno
import glob
import os
import re

from apr.errors import FormatError, needs_extra
from apr.formats.huggingface.folder import ATTACHED
from apr.formats.huggingface.weights import WEIGHTS
from apr.tensors.shards import shard_glob, unsharded

_ADDRESS = re.compile(
    r"hf://(?P<repo>[^/@]+(?:/[^/@]+)?)(?:@(?P<revision>refs/\w+/\w+|[^/]+))?(?:/(?P<file>.+))?/?"
)


def fetch(address: str) -> tuple[str, str]:
    """The local path of a model on the Hub, and the model's name."""
    match = _ADDRESS.fullmatch(address)
    if not match:
        raise ValueError(f"expected hf://owner/name, hf://owner/name@revision or .../file, not {address!r}")
    with needs_extra("hub", "reading from the Hugging Face Hub"):
        import huggingface_hub

    repo, revision, file = match.group("repo", "revision", "file")
    try:
        if file:
            # With its shards, or the other parts of a split GGUF file.
            patterns = [glob.escape(file), shard_glob(unsharded(file))]
            folder = huggingface_hub.snapshot_download(repo, revision=revision, allow_patterns=patterns)
            return os.path.join(folder, file), repo
        for stem, suffix in map(os.path.splitext, WEIGHTS):
            weights = [f"{stem}{suffix}", f"{stem}{suffix}.index.json", shard_glob(stem + suffix)]
            folder = huggingface_hub.snapshot_download(
                repo, revision=revision, allow_patterns=[*ATTACHED, *weights]
            )
            if any(name.startswith(stem) and name.endswith(suffix) for name in _listing(folder)):
                return folder, repo
    except ValueError:
        raise
    except Exception as error:  # The client's errors differ from release to release.
        cause = next((line for line in str(error).splitlines() if line), type(error).__name__)
        advice = "check the name and the network, and run 'hf auth login' for a private or gated model"
        raise OSError(errno.EIO, f"cannot be fetched ({cause}); {advice}", address) from error
    raise FormatError(
        f"it has no model.safetensors or pytorch_model.bin; name a file, as in {address}/model.gguf"
    )


def _listing(folder: str) -> list[str]:
    return os.listdir(folder) if os.path.isdir(folder) else []
