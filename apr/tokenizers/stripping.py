"""Added tokens that take the whitespace beside them: `lstrip` and `rstrip`.

GGUF has no key for this. llama.cpp knows one case, by the model's name: where that holds "phi3" or "phi-3",
it strips after all added tokens but three, and does not load a vocabulary that lacks those.
"""

import re

from apr.formats.gguf.values import Keys, lookup
from apr.tokenizers.added import unmatched
from apr.tokenizers.reading import Folder
from apr.tokenizers.vocabulary import PREFIX, Vocabulary

_PHI3_NAME = r"(?i)(phi)-?(3)"
_PHI3_KEY = "strips_as_phi3"  # llama.cpp does not read this key.
_NOT_STRIPPING = {"<unk>", "<s>", "<|endoftext|>"}


def check_stripping(folder: Folder, vocabulary: Vocabulary) -> None:
    tokens = vocabulary.added.values()
    wrong = [token for token in tokens if token.lstrip or token.rstrip]
    if wrong and vocabulary.ids.keys() >= {"</s>", *_NOT_STRIPPING}:
        as_phi3 = [t for t in tokens if t.lstrip or t.rstrip == (t.content in _NOT_STRIPPING)]
        if not as_phi3 or (folder.architecture == "phi3" and len(as_phi3) < len(wrong)):
            wrong = as_phi3
            vocabulary.set(_PHI3_KEY, True)
    for token in wrong:
        # Phi-4's and RoBERTa's own tokenizers have these, and their prompts put no space there.
        is_mask = folder.architecture == "bert" and token.content == "<mask>"
        if folder.architecture != "phi3" and not is_mask:
            raise unmatched(token, "lstrip" if token.lstrip else "rstrip", "with the whitespace beside it")
    if wrong:
        folder.notes.append(
            f"llama.cpp and transformers disagree on dropping the whitespace beside {wrong[0].content!r:.60}"
            + f" and {len(wrong) - 1} more" * (len(wrong) > 1)
        )


def fitting_name(name: str | None, keys: Keys, notes: list[str]) -> str | None:
    """The model's name, changed if it would make llama.cpp strip otherwise than the tokenizer does."""
    strips = PREFIX + _PHI3_KEY in keys
    if PREFIX + "model" not in keys or strips == bool(re.search(_PHI3_NAME, name or "")):
        return name
    fitting = f"{name or 'model'} (Phi-3)" if strips else re.sub(_PHI3_NAME, r"\1 \2", name or "")
    notes.append(
        f"named it {fitting!r:.200}, since llama.cpp tells by the name whether to tokenize as Phi-3 does"
    )
    return fitting


def stripping_tokens(keys: Keys, added: list[str]) -> set[str]:
    """For the way back: those of the added tokens that have `rstrip`."""
    if PREFIX + _PHI3_KEY in keys or re.search(_PHI3_NAME, lookup(keys, "general.name", str, "")):
        return set(added) - _NOT_STRIPPING
    return set()
