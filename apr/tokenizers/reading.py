"""The tokenizer files of a Hugging Face model, parsed and checked."""

from dataclasses import dataclass
from typing import Any, NoReturn

from msgspec import Struct, ValidationError, convert, field

from apr.errors import FormatError, UnsupportedError
from apr.formats.huggingface.config import GENERATION_CONFIG, Files, Settings
from apr.formats.huggingface.pipeline import lowers_case
from apr.tokenizers.traits import TokenizerTraits

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
TIKTOKEN, TEKKEN = "tiktoken.model", "tekken.json"
_SPECIAL_TOKENS = "special_tokens_map.json"

Step = dict[str, Any]
"""One step of a normalizer, a pre-tokenizer or a post-processor."""


class AddedToken(Struct):
    content: str
    id: int = -1
    special: bool = False
    normalized: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class Model(Struct):
    type: str | None = None
    vocab: dict[str, int] | list[tuple[str, float]] = {}
    merges: list[str | tuple[str, str]] | None = None
    unk_token: str | None = None
    unk_id: int | None = None
    dropout: float | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None

    @property
    def algorithm(self) -> str:
        """Return the model's type, or infer it, since old files do not name it."""
        if self.type:
            return self.type
        if isinstance(self.vocab, list):
            return "Unigram"
        return "WordPiece" if self.merges is None and self.continuing_subword_prefix else "BPE"


class TokenizerJson(Struct):
    model: Model = field(default_factory=Model)
    added_tokens: list[AddedToken] = []
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: Step | None = None


class NamedTemplate(Struct):
    name: str
    template: str


class TokenizerConfigJson(Struct):
    tokenizer_class: str | None = None
    added_tokens_decoder: dict[int, AddedToken] | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    legacy: bool | None = None
    do_lower_case: bool | None = None
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool | None = None
    split_special_tokens: bool | None = None
    model_input_names: list[str] | None = None
    clean_up_tokenization_spaces: bool | None = None
    chat_template: str | list[NamedTemplate] | dict[str, str] | None = None


@dataclass
class TokenizerFiles:
    """A model's parsed tokenizer files, and what the export must know besides."""

    files: Files
    model: Settings  # the settings of config.json
    traits: TokenizerTraits
    rows: int  # the number of embeddings
    notes: list[str]
    usual_form: bool = False  # as `tokenizer_keys` describes it

    def __post_init__(self) -> None:
        self.has_file = TOKENIZER in self.files.paths
        self.file = self.files.json(TOKENIZER, TokenizerJson)
        self.config = self.files.json(TOKENIZER_CONFIG, TokenizerConfigJson)
        self.generation = self.files.json(GENERATION_CONFIG, dict[str, Any])
        self.lowers_case = lowers_case(self.files)
        self.class_name = (self.config.tokenizer_class or "").removesuffix("Fast")
        self.normalizers = steps_of(self.file.normalizer)
        self.pre_tokenizers = steps_of(self.file.pre_tokenizer)

        self.named = _named_tokens(self.files, TOKENIZER_CONFIG)
        self.assumed: dict[str, AddedToken] = {}
        older = _named_tokens(self.files, _SPECIAL_TOKENS)
        if self.config.added_tokens_decoder is None:  # Otherwise transformers ignores the older files.
            self.named |= older

    @property
    def is_generic(self) -> bool:
        """Return whether transformers takes the files as they are. Other classes have their own steps."""
        return (
            self.class_name in ("PreTrainedTokenizer", "TokenizersBackend")
            or self.traits.ignores_class
            or (self.class_name == "LlamaTokenizer" and self.is_byte_level)
        )

    @property
    def is_byte_level(self) -> bool:
        return any(has(step, type="ByteLevel") for step in self.pre_tokenizers)

    def assume(self, texts: dict[str, str]) -> None:
        """Record the special tokens, by role, that the tokenizer's class adds if the config names none."""
        config = self.files.json(TOKENIZER_CONFIG, dict[str, Any])
        self.assumed = {
            role: AddedToken(text, special=True)
            for role, text in texts.items()
            if f"{role}_token" not in config
        }

    def vocab(self) -> dict[str, int]:
        if not isinstance(self.file.model.vocab, dict):
            raise FormatError(f"{TOKENIZER}: a {self.file.model.algorithm} model must map tokens to ids")
        return self.file.model.vocab


def _named_tokens(files: Files, path: str) -> dict[str, AddedToken]:
    """Return the special tokens by role, such as "eos". In a list, the role is its name and the index."""
    named: dict[str, Any] = {}
    for key, value in files.json(path, dict[str, Any]).items():
        if key in ("additional_special_tokens", "extra_special_tokens") and isinstance(value, list | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            named |= {f"{key}.{place}": item for place, item in items}
        elif key.endswith("_token") and not key.startswith("add_"):
            named[key.removesuffix("_token")] = value
    tokens = {}
    for role, value in named.items():
        if value and isinstance(value, str | dict):
            fields = value if isinstance(value, dict) else {"content": value}
            try:
                tokens[role] = convert(fields | {"special": True}, AddedToken, strict=False)
            except ValidationError as error:
                raise FormatError(f"{path}: the token {role!r:.60} is not as expected: {error}") from None
    return tokens


def steps_of(step: Step | None) -> list[Step]:
    """Return the steps of a normalizer, pre-tokenizer or post-processor, with sequences flattened."""
    if step is None or step.get("type") != "Sequence":
        return [step] if step else []
    inner = step.get("normalizers") or step.get("pretokenizers") or step.get("processors") or []
    if not isinstance(inner, list) or not all(isinstance(item, dict) for item in inner):
        raise FormatError(f"{TOKENIZER}: a Sequence must list its steps, found {inner!r:.60}")
    return [leaf for item in inner for leaf in steps_of(item)]


def has(step: Step, **fields: Any) -> bool:
    return all(step.get(name) == value for name, value in fields.items())


def refuse(what: str, step: object) -> NoReturn:
    raise UnsupportedError(
        f"{TOKENIZER} has a {what} that llama.cpp lacks, so token ids would differ: {step!r:.300}"
    )
