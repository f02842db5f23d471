"""Applies a family's rules to a model's tensors, in either direction, and checks every shape."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence

from apr.architectures.base import Architecture
from apr.architectures.decoder import HF_OUTPUT, Decoder
from apr.architectures.keys import LAYERS
from apr.architectures.pooling import POOLING
from apr.architectures.rule import Rule, chosen
from apr.dtypes import GGML_TYPES
from apr.errors import FormatError, UnsupportedError, located
from apr.formats.huggingface.config import CONFIG, Settings
from apr.tensors.ops import Decode, Op, Shape, Split
from apr.tensors.recoded import recoded
from apr.tensors.roles import Counterpart
from apr.tensors.source import Tensor

Tensors = Mapping[str, Tensor]

_BARE_CLASS = re.compile(r"(?<!Head)Model\b")  # transformers names a model without its head like this.


def by_short_name(tensors: Tensors, architecture: Architecture, *, tied: bool) -> dict[str, Tensor]:
    """Rename a checkpoint's tensors as the rules name them. Leave out an output that is the embedding."""
    result: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        short = architecture.short_name(name)
        if short in result:
            raise FormatError(f"it has one tensor under two names, {result[short].origins[0]!r} and {name!r}")
        result[short] = tensor._replace(alias=tensor.alias or name, origins=(name,))
    if not isinstance(architecture, Decoder):
        return result
    embedding, output = f"{architecture.embedding}.weight", result.get(HF_OUTPUT)
    if output is not None and (tied if embedding not in result else result[embedding].alias == output.alias):
        result.setdefault(embedding, output)
        del result[HF_OUTPUT]
    return result


def check_output(
    tensors: Tensors, architecture: Architecture, config: Settings, keys: Container[str]
) -> None:
    """Raise if an untied model lacks its output layer, since llama.cpp would use the embeddings instead.

    `tensors` go by the checkpoint's names. A model that is not meant to predict tokens needs no such layer.
    """
    if not isinstance(architecture, Decoder) or config.get("tie_word_embeddings"):
        return
    if HF_OUTPUT in map(architecture.short_name, tensors) or POOLING in keys:
        return
    if not _BARE_CLASS.search(str(config.get("architectures"))):
        raise FormatError(
            f"it lacks the tensor {HF_OUTPUT!r}, the output layer, and its {CONFIG} does not set "
            "'tie_word_embeddings'"
        )
    architecture.notes.append(f"its class has no {HF_OUTPUT!r}, so the file gives embeddings and no text")


def to_gguf(
    tensors: Tensors,
    architecture: Architecture,
    place: str,
    *,
    may_decode: bool,
    like: Container[str] | None = None,
) -> dict[str, Tensor]:
    """Return GGUF's tensors in the order of their sources, so that a file is read from front to back.

    `tensors` go by short name. Unless it `may_decode`, a rule that cuts quantized blocks is an error.
    Of several ways to store some weights, it takes the one whose GGUF names are in `like`, or else the first.
    """
    tensors = _without_left_out(tensors, architecture)
    _check_types(tensors, architecture)

    def is_present(rule: Rule) -> bool:
        return next(rule.source_names()) in tensors and (like is None or rule.gguf in like)

    rules = []
    for rule in chosen(architecture.rules(), is_present):
        if not rule.optional or any(name in tensors for name in rule.source_names()):
            for name, shape in zip(rule.source_names(), rule.source_shapes(), strict=True):
                _check_tensor(tensors.get(name), architecture.full_name(name), shape, architecture)
            rules.append(rule)
    used = {name for rule in rules for name in rule.source_names()}
    if zero_biases := [name for name in tensors if name not in used and _is_added_zero_bias(name, tensors)]:
        example = tensors[zero_biases[0]].origins[0]
        architecture.notes.append(f"left out biases that are all zeros, such as {example!r}")
    used.update(zero_biases)
    _refuse_surplus((tensors[name].origins[0] for name in tensors if name not in used), architecture)

    result, position, decoded = {}, {name: index for index, name in enumerate(tensors)}, set[str]()
    for rule in sorted(rules, key=lambda rule: position[next(rule.source_names())]):
        sources = [tensors[name] for name in rule.source_names()]
        origins = tuple(source.origins[0] for source in sources)
        allowed = may_decode or any(source.was_quantized for source in sources)  # apr chose those blocks.
        decode = _decoder(f"{place}: tensor {origins[0]!r}", decoded, allowed=allowed)
        with located(f"tensor {origins[0]!r}"):
            exact = any(source.exact for source in sources)
            for op in rule.ops:
                sources = op.apply(sources, decode)
        result[rule.gguf] = sources[0]._replace(
            alias=None, origins=origins, exact=exact, counterpart=Counterpart(rule.gguf, rule.role)
        )
    if decoded:
        architecture.notes.append(
            f"decoded {len(decoded)} quantized weights to rearrange them, so their error stays"
        )
    return result


def from_gguf(tensors: Tensors, architecture: Architecture, place: str) -> dict[str, Tensor]:
    """Invert `to_gguf`, and return the tensors under a checkpoint's full names."""
    rules, tensors = {}, dict(tensors)
    for rule in chosen(architecture.rules(), lambda rule: rule.gguf in tensors):
        if (tensor := tensors.get(rule.gguf)) and rule.shape == (1, *tensor.shape):
            tensors[rule.gguf] = tensor._replace(shape=rule.shape)  # llama-quantize drops such an axis.
        if not rule.optional or rule.gguf in tensors:
            _check_tensor(tensors.get(rule.gguf), rule.gguf, rule.shape, architecture)
            rules[rule.gguf] = rule
    _refuse_surplus((name for name in tensors if name not in rules), architecture)

    by_sources = defaultdict(list)
    for name in tensors:
        by_sources[rules[name].sources].append(rules[name])
    result = {}
    for group in by_sources.values():
        origins = tuple(rule.gguf for rule in group)
        with located(f"tensor {origins[0]!r}"):
            sources = _undo_rules(group, tensors, _decoder(f"{place}: tensor {origins[0]!r}", set()))
        for name, tensor in zip(group[0].source_names(), sources, strict=True):
            full_name = architecture.full_name(name)
            result[full_name] = tensor._replace(alias=None, origins=origins, counterpart=None)
    return result


def _undo_rules(rules: Sequence[Rule], tensors: Tensors, decode: Decode) -> list[Tensor]:
    """Recover the source tensors of one rule, or of several rules that each take a part of them."""
    ops = rules[0].ops
    at = next((index for index, op in enumerate(ops) if isinstance(op, Split)), None)
    if at is None:
        return _undo(ops, [tensors[rules[0].gguf]], decode)
    parts: dict[int, Tensor] = {}
    for rule in rules:
        split = rule.ops[at]
        assert isinstance(split, Split)
        (parts[split.index],) = _undo(rule.ops[at + 1 :], [tensors[rule.gguf]], decode)
        if len(rules) != len(split.lengths):
            raise FormatError(f"it is one of {len(split.lengths)} parts of a tensor, and another is missing")
    return _undo(ops[: at + 1], [parts[index] for index in sorted(parts)], decode)


def _undo(ops: Sequence[Op], tensors: list[Tensor], decode: Decode) -> list[Tensor]:
    for op in reversed(ops):
        tensors = op.undo(tensors, decode)
    return tensors


def _decoder(place: str, decoded: set[str], *, allowed: bool = True) -> Decode:
    """Return a function that decodes a tensor to F32, and adds `place` to `decoded` if it was quantized."""

    def decode(tensor: Tensor) -> Tensor:
        if tensor.decodable_type().quantized:
            if not allowed:
                raise UnsupportedError(
                    f"GGUF stores it transposed or regrouped, which its {tensor.dtype} blocks do not allow. "
                    "Export the unquantized model with -q, or accept the loss and decode it with "
                    "--dtype float16"
                )
            decoded.add(place)
        return recoded(tensor, "F32", place)

    return decode


def _without_left_out(tensors: Tensors, architecture: Architecture) -> Tensors:
    """Drop the tensors that GGUF has no use for, with a note for each kind."""
    for pattern, description in architecture.left_out().items():
        if names := dict.fromkeys(filter(re.compile(pattern).fullmatch, tensors)):
            example = tensors[next(iter(names))].origins[0]
            count = f"{len(names):,} tensors" if len(names) > 1 else "1 tensor"
            architecture.notes.append(f"left out {count} {description}, such as {example!r}")
            tensors = {name: tensor for name, tensor in tensors.items() if name not in names}
    return tensors


def _check_types(tensors: Tensors, architecture: Architecture) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype in ("I32", "I64") and name.endswith(architecture.integer_tensors):
            continue
        dtype = GGML_TYPES.get(tensor.dtype)
        if dtype is None or not (dtype.quantized or (dtype.floating and dtype.block_bytes > 1)):
            raise UnsupportedError(
                f"tensor {tensor.origins[0]!r}: llama.cpp cannot run {tensor.dtype} weights; "
                "use the unquantized model"
            )


def _is_added_zero_bias(name: str, tensors: Tensors) -> bool:
    """Return whether this is the zero bias that AutoGPTQ gives a packed layer that had none."""
    weight = tensors.get(f"{name.removesuffix('.bias')}.weight")
    is_bias = weight is not None and weight.was_quantized and tensors[name].shape == weight.shape[:1]
    return is_bias and not any(tensors[name].data.read())


def _check_tensor(tensor: Tensor | None, name: str, shape: Shape, architecture: Architecture) -> None:
    if tensor is None:
        raise FormatError(f"it lacks the tensor {name!r}, which a {architecture.name} model needs")
    if tensor.shape != shape:
        raise FormatError(
            f"tensor {name!r}: the model's settings imply the shape {list(shape)}, found {list(tensor.shape)}"
        )


def _refuse_surplus(names: Iterable[str], architecture: Architecture) -> None:
    for name in names:
        if name.endswith("_proj.bias"):
            raise UnsupportedError(
                f"tensor {name!r}: its {CONFIG} gives that layer no bias ('attention_bias', 'mlp_bias'), "
                "so transformers would drop it"
            )
        raise UnsupportedError(
            f"tensor {name!r}: a {architecture.name} model of {architecture.sizes[LAYERS]} layers "
            "has no place for it"
        )
