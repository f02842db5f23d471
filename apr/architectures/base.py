"""The interface between a model family and the map stage."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal

from apr.architectures.keys import CONTEXT, EXPERTS, EXPERTS_USED, LAYERS, VOCABULARY, Setting, per_layer
from apr.architectures.rule import Rules
from apr.errors import FormatError, UnsupportedError
from apr.formats.huggingface.config import CONFIG, Files, Settings
from apr.metadata.gguf_values import Keys, lookup
from apr.tensors.source import Source, Tensor
from apr.tokenizers.traits import TokenizerTraits

_LLAMA_CPP_LIMITS = {LAYERS: 512, EXPERTS: 1024}


class Architecture(ABC):
    """One model of a family. `sizes` holds its settings by GGUF key, and the rules follow from those alone.

    Exporting to GGUF calls `read_config`, `rules` and `keys`. Restoring a Hugging Face model from GGUF calls
    `read_keys`, `rules` and `config`.
    """

    name: str  # llama.cpp's name for the architecture; `read_config` may choose another
    model_type: ClassVar[str]  # A restored config has this, and the first of `classes`.
    classes: ClassVar[tuple[str, ...]]  # Any other class under a known model_type has code of its own.

    settings: ClassVar[Mapping[str, Setting]]  # by GGUF key
    defaults: ClassVar[Mapping[str, Any]] = {}  # what transformers assumes where config.json is silent
    aliases: ClassVar[Mapping[str, str]] = {}  # other names of settings, which take precedence
    # The settings that have no key, each with the values that llama.cpp runs.
    fixed: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    # Every other setting that transformers acts on is in one of these lists, to which each subclass adds.
    # A setting in no list is hidden from the family, since transformers ignores it too.
    followed: ClassVar[tuple[str, ...]] = (
        *("architectures", "model_type", "tie_word_embeddings"),
        "transformers_weights",  # The folder's reader follows this one.
    )
    harmless: ClassVar[tuple[str, ...]] = (
        *("transformers_version", "name_or_path", "dtype", "torch_dtype", "use_cache"),
        *("attn_implementation", "experts_implementation", "fusion_config", "chunk_size_feed_forward"),
        *("return_dict", "output_attentions", "output_hidden_states", "output_router_logits"),
        *("id2label", "label2id", "num_labels", "problem_type"),
        *("initializer_range", "attention_dropout", "router_aux_loss_coef", "pretraining_tp"),  # for training
    )
    refused: ClassVar[tuple[str, ...]] = (  # It is an error to set one, unless the family follows it.
        *("per_layer_config", "attention_chunk_size", "kv_sharing_modes"),
        *("is_encoder_decoder", "add_cross_attention", "text_config"),
    )

    outer_defaults: ClassVar[Mapping[str, Any]] = {}  # the defaults of a multimodal model's outer config
    # The sizes that can be read from a checkpoint: by GGUF key, a tensor's short name and its axis.
    measured: ClassVar[Mapping[str, tuple[str, int]]] = {}

    prefix: ClassVar[str] = "model."  # starts the tensors' names, but a checkpoint may lack it
    unprefixed: ClassVar[tuple[str, ...]] = ("lm_head.",)
    renamed: ClassVar[Mapping[str, str]] = {}  # maps other endings of tensors' names to those in the rules
    computed: ClassVar[tuple[str, ...]] = ()  # the GGUF names that `vectors` may hold
    integer_tensors: ClassVar[tuple[str, ...]] = ()  # the endings of the names of those that hold indices
    ignores_adapters: ClassVar[str] = ""  # a pattern for more GGUF names whose adapters llama.cpp skips

    tokenizer: ClassVar = TokenizerTraits()

    def __init__(self) -> None:
        self.sizes: dict[str, Any] = {}
        self.vectors: dict[str, list[float]] = {}  # F32 tensors that stand for settings; `keys` makes them
        self.notes: list[str] = []
        self.outer = Settings({})  # the whole config.json, if the family's settings are a section of it
        self._wrappers = re.compile(rf"(?:{re.escape(self.prefix)}|language_model\.)*")

    @abstractmethod
    def rules(self) -> Rules: ...

    def left_out(self) -> dict[str, str]:
        """Return a pattern for each kind of tensor that GGUF omits, with the report's words for it."""
        return {}

    def short_name(self, name: str) -> str:
        """Return a checkpoint's name for a tensor as the rules spell it, without the prefix."""
        name = self._wrappers.sub("", name, count=1)
        ending = next((ending for ending in self.renamed if name.endswith(ending)), None)
        return name.removesuffix(ending) + self.renamed[ending] if ending else name

    def full_name(self, short: str) -> str:
        return short if short.startswith(self.unprefixed) else self.prefix + short

    def implied(self, key: str) -> Any:
        """Return the value of an absent setting, if it follows from the settings read before it."""
        return None

    def check(self) -> None:
        """Raise if the sizes contradict each other, or llama.cpp cannot run them."""
        experts, used = self.sizes.get(EXPERTS, 0), self.sizes.get(EXPERTS_USED, 0)
        if used > experts or (experts and not used):
            raise FormatError(f"expected each token to use from 1 to all of {experts} experts, found {used}")

    @classmethod
    def listed(cls, kind: Literal["followed", "harmless", "refused"]) -> set[str]:
        """Return one of the three lists of settings, with the entries of every base class."""
        names = {name for each in cls.__mro__ for name in vars(each).get(kind, ())}
        if kind == "followed":
            return names.union((each.name for each in cls.settings.values()), cls.defaults, cls.aliases)
        return (names.union(cls.fixed) if kind == "refused" else names) - cls.listed("followed")

    @classmethod
    def known_settings(cls, values: Mapping[str, Any]) -> Settings:
        """Return the config as transformers reads it: absent settings take defaults, and nulls do not."""
        known = cls.listed("followed") | cls.listed("harmless") | cls.listed("refused")
        own = {name: value for name, value in values.items() if name in known or name.endswith("_token_id")}
        renamed = {name: own[alias] for alias, name in cls.aliases.items() if own.get(alias) is not None}
        return Settings({**cls.defaults, **own, **renamed})

    def read_config(self, config: Settings, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Fill `sizes` from config.json. `shapes` has the checkpoint's tensors, by short name."""
        for key, (name, kind, optional) in self.settings.items():
            shown = self.measure(key, shapes)
            if shown and key in (VOCABULARY, CONTEXT):
                value: float = shown  # Embeddings get resized while the config stays as it was.
            elif kind is bool:
                value = config.flag(name)
            elif optional and config.get(name, 0) == 0:
                value = kind()
            else:
                value = (config.count if kind is int else config.number)(name, shown or self.implied(key))
            self.set_size(key, value)

    def measure(self, key: str, shapes: Mapping[str, tuple[int, ...]]) -> int | None:
        """Return one of the `measured` sizes, or None if no tensor shows it."""
        tensor, axis = self.measured.get(key, ("", 0))
        return shapes[tensor][axis] if axis < len(shapes.get(tensor, ())) else None

    def check_fixed(self, config: Settings) -> None:
        """Refuse settings that llama.cpp cannot follow. Call it first, so that no error blames a tensor."""
        for name, allowed in self.fixed.items():
            is_off = name in config.nulls and allowed[0] is True
            if is_off or config.get(name, allowed[0]) not in allowed:
                raise refusal(name, config.get(name), f"runs only {allowed[0]!r}")
        for name in sorted(self.listed("refused") - self.fixed.keys()):
            if config.get(name):
                raise refusal(name, config.get(name), f"has no such setting for a {self.name} model")

    def keys(self, config: Settings, files: Files) -> dict[str, Any]:
        """Return the keys to write, without the prefix. Raise if llama.cpp would not follow the config."""
        return {key: value for key, value in self.sizes.items() if key != VOCABULARY}

    def finish(self, source: Source, files: Files, keys: Keys, tensors: dict[str, Tensor]) -> None:  # noqa: B027
        """Check or add what depends on the weights or the tokenizer, once all keys and tensors exist."""

    @classmethod
    def restores(cls, keys: Keys) -> bool:
        """Return whether this family restores such a GGUF file, among those that share its `name`."""
        experts = cls.settings.get(EXPERTS)
        return bool(experts) if lookup(keys, EXPERTS, int, 0) else not experts or experts.optional

    def read_keys(self, keys: Keys, shown: Mapping[str, int]) -> None:
        """Fill `sizes` from GGUF's keys, without their prefix.

        `shown` has the sizes read from tensors: the width, the vocabulary, and each tensor's rows by name.
        """
        for key, (_, kind, optional) in self.settings.items():
            if key in keys and keys[key].length is not None and LAYERS in self.sizes:
                value, *others = set(per_layer(keys, key, kind, self.sizes[LAYERS]))
                if others:
                    raise UnsupportedError(f"its layers differ in {key!r}, which no config can say")
            else:
                absent = kind() if optional or kind is bool else shown.get(key) or self.implied(key) or ...
                value = lookup(keys, key, kind, absent)  # With `...` as the default, the key must exist.
            if not (0 < value < math.inf or (value == 0 and (optional or kind is bool))):
                raise FormatError(f"the key {key!r} must be positive, found {value}")
            self.set_size(key, value)

    def config(self, keys: Keys, tensors: Collection[str]) -> dict[str, Any]:
        """Return the config.json for a GGUF file that has these keys and tensors."""
        config: dict[str, Any] = {"architectures": [self.classes[0]], "model_type": self.model_type}
        config |= {each.name: self.sizes[key] for key, each in self.settings.items() if key in self.sizes}
        return config | {name: allowed[0] for name, allowed in self.fixed.items()}

    def set_size(self, key: str, value: Any) -> None:
        """Store a size. Counts are checked at once, since lists of that length are built from them."""
        if key in _LLAMA_CPP_LIMITS and value > _LLAMA_CPP_LIMITS[key]:
            raise FormatError(f"its {key} is {value:,}, but llama.cpp allows {_LLAMA_CPP_LIMITS[key]:,}")
        self.sizes[key] = value


def refusal(name: str, value: Any, llama_cpp: str) -> UnsupportedError:
    """Return the error for a setting that llama.cpp would not follow. `llama_cpp` says what it does."""
    return UnsupportedError(f"{CONFIG} sets {name!r} to {value!r:.60}, but llama.cpp {llama_cpp}")
