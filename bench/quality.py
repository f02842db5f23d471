"""The peer of the quality goals, llama-quantize with llama-imatrix's matrix, and KL divergence in llama.cpp.

The peer's files take minutes to make and never change, so they are kept in the cache folder.
"""

import gettext
import hashlib
import os
import sysconfig
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

import apr
from tests import llama_tools, llamacpp
from tests.hub import model_folder

THREADS = min(2, len(os.sched_getaffinity(0)))
WINDOW = 512
CALIBRATION_TOKENS = 16384

# The text is Python's manual, with runs of spaces closed up. Calibration never sees its second half.
_MANUAL = " ".join(llamacpp.PROSE.split())
CALIBRATION_TEXT, HELD_OUT_TEXT = _MANUAL[: len(_MANUAL) // 2], _MANUAL[len(_MANUAL) // 2 :]


def unlike_text():
    """Return a text that is half German, from apt's translation, and half C, from Python's headers."""
    messages = gettext.translation("apt", "/usr/share/locale", ["de"])._catalog
    german = " ".join(" ".join(text for key, text in messages.items() if key).split())
    code = Path(sysconfig.get_path("include"), "object.h").read_text("utf-8")
    return f"{german[:20_000]}\n{' '.join(code.split())[:20_000]}"


def fixed_texts():
    """Return a text to calibrate on and one that is held out, both the same on every Debian and Ubuntu.

    Python's manual changes with its version, and other tokens move a ratio of divergences by several percent.
    """
    text = " ".join(Path("/usr/share/common-licenses/GPL-3").read_text("utf-8").split())
    return text[: len(text) // 3], text[len(text) // 3 :]


def _cached(model, name, make, text=CALIBRATION_TEXT):
    """Return the path of a file that `make(path)` writes, once for each model and calibration text."""
    digest = hashlib.sha256(text.encode()).hexdigest()[:8]
    path = llama_tools.cache_folder() / f"{model.rpartition('/')[2]}-{digest}" / name
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        unfinished = path.with_name(f"{os.getpid()}-{name}")
        make(unfinished)
        unfinished.rename(path)
    return path


def calibration_file(model, text=CALIBRATION_TEXT):
    return _cached(model, "calibration.txt", lambda path: path.write_text(text, "utf-8"), text)


def reference(model):
    """Return the path of the model as a float32 GGUF file, for which llama.cpp rounds no activations."""
    return _cached(model, "f32.gguf", lambda path: apr.convert(model_folder(model), path, dtype="f32"))


def peer_imatrix(model, text=CALIBRATION_TEXT, tokens=CALIBRATION_TOKENS):
    def make(path):
        files = reference(model), calibration_file(model, text), path
        llama_tools.run(*llama_tools.imatrix_command(*files, tokens, WINDOW, THREADS), "-b", WINDOW)

    return _cached(model, f"imatrix-{tokens}.gguf", make, text)


def peer_file(model, recipe, text=CALIBRATION_TEXT, tokens=CALIBRATION_TOKENS):
    def make(path):
        importance = ("--imatrix", peer_imatrix(model, text, tokens))
        llama_tools.run(
            *llama_tools.quantize_command(reference(model), path, recipe, *importance, threads=THREADS)
        )

    return _cached(model, f"{recipe.upper()}-{tokens}.gguf", make, text)


def _log_probabilities(model, ids, first):
    logits = llamacpp.logits(model, ids)[first:]
    logits -= logits.max(axis=-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


def divergences(exact_path, paths, text, windows, length, first=None, part=slice(None)):
    """Return each file's KL divergence at each token, as an array of [file, window, token].

    Each window is scored from the token `first`: by default only its second half, as in llama-perplexity.
    The windows are evenly spaced, and `part` chooses among them.
    """
    first = length // 2 if first is None else first
    with ExitStack() as stack:
        exact, *models = (
            stack.enter_context(llamacpp.load(path, context=length, logits_all=True, threads=THREADS))
            for path in (exact_path, *paths)
        )
        ids = exact.tokenize(text.encode(), add_bos=False, special=True)
        start_of_text = llamacpp.token_ids(exact, "")
        found = []
        for start in np.linspace(0, len(ids) - length, windows, dtype=int)[part]:
            window = (start_of_text + ids[start : start + length])[:length]
            expected = _log_probabilities(exact, window, first)
            weights = np.exp(expected)
            found.append(
                [(weights * (expected - _log_probabilities(each, window, first))).sum(-1) for each in models]
            )
    return np.array(found, float).swapaxes(0, 1)


class Paired(NamedTuple):
    """Two files' mean KL divergence on the same tokens, and the standard error of the difference."""

    kl: float
    peer_kl: float
    difference_error: float

    @classmethod
    def of(cls, ours, theirs):
        # The tokens of one window are not independent, so the error is taken over the windows.
        differences = (ours - theirs).mean(axis=-1)
        error = differences.std(ddof=1) / len(differences) ** 0.5
        return cls(float(ours.mean()), float(theirs.mean()), float(error))

    def __str__(self):
        ratio, error = self.kl / self.peer_kl, self.difference_error / self.peer_kl
        return f"KL {self.kl:.4g} beside {self.peer_kl:.4g}: {ratio:.3f} +- {error:.3f}"
