"""Turns each module of an adapter into steps on the base's tensors, and checks every shape."""

import re
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping

from apr.architectures.model_types import WITH_CONV1D, WITH_TRANSPOSED_EXPERTS
from apr.checkpoints.lora_adapter import Adapter, LoraPart, ModuleTensors
from apr.checkpoints.lora_config import UNKNOWN_ORDER
from apr.checkpoints.lora_data import LowRank, Magnitude, Rows, Step, as_floats
from apr.checkpoints.lora_names import BaseNames, is_in_tower, is_output
from apr.checkpoints.quantization_config import version_of
from apr.errors import FormatError, UnsupportedError, located, some_of
from apr.formats.huggingface.weights import ADAPTER_CONFIG
from apr.tensors.data import in_memory
from apr.tensors.ops import Reshape, Shape, Split, Stack, Transpose
from apr.tensors.source import Tensor

Placed = Iterator[tuple[str, Step]]

_SAMPLED_FACTORS = 4  # for telling the order of the experts' columns
_START_AT_ZERO = (LoraPart.B, LoraPart.EMBEDDING_A, LoraPart.BIAS)
_CONV1D = re.compile(r"(?:.*\.)?(?:c_attn|q_attn|c_proj|c_fc2?)")
_FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,9})\.(?:(gate_proj|w1)|(up_proj|w3)|down_proj|w2)")


def steps_of(
    adapter: Adapter, shapes: Mapping[str, Shape], model_type: object, notes: list[str]
) -> dict[str, list[Step]]:
    """Return the adapter's steps by the name of the base's tensor, given the base's shapes and type."""
    placer, steps, untrained = _Placer(adapter, shapes, model_type), defaultdict(list), []
    for module, parts in adapter.modules:
        with located(f"{adapter.source.name}: tensor {next(iter(parts.values())).origins[0]!r}"):
            if is_in_tower(module) and not placer.finds(module):
                _require_untrained(parts)
                untrained.append(module)
                continue
            for name, step in placer.place(module, dict(parts)):
                steps[name].append(step)
    if untrained:
        notes.append(f"left out factors for images or sound that are still zero: {some_of(untrained, 1)}")
    return dict(steps)


def _require_untrained(parts: ModuleTensors) -> None:
    """Raise unless a tower's update is zero, as when `q_proj` selected its modules for training on text."""
    at_zero = [parts[part] for part in _START_AT_ZERO if part in parts]
    if not at_zero or any(any(memoryview(as_floats(each).data.read()).cast("f")) for each in at_zero):
        raise UnsupportedError(
            "it changes a part for images or sound, and there is only the language model to apply it to. "
            "Merge the adapter into the whole model's folder with --lora, and for GGUF again with --mmproj"
        )


def transposed(tensor: Tensor) -> Tensor:
    return Transpose().forward(tensor, as_floats)


class _Placer:
    def __init__(self, adapter: Adapter, shapes: Mapping[str, Shape], model_type: object) -> None:
        self._config, self._scale, self._model_type = adapter.config, adapter.scale, model_type
        self._modules = adapter.modules
        self._grouped: dict[Shape, bool | None] = {}  # what the B's of each shape show
        self._shapes, self._names = shapes, BaseNames(shapes)
        self._parameter_names = sorted({name.rpartition(".")[2] for name in self._config.target_parameters})

    def finds(self, module: str) -> bool:
        """Return whether the base has this module's weight, or a parameter of it that the adapter targets."""
        return any(self._names.find(f"{module}.{ending}") for ending in ("weight", *self._parameter_names))

    def place(self, module: str, parts: ModuleTensors) -> Placed:
        """Yield a module's steps. Each kind of module pops its tensors from `parts`, and none may remain."""
        if LoraPart.TOKENS in parts:
            yield from self._tokens(module, parts.pop(LoraPart.TOKENS))
        elif LoraPart.EMBEDDING_A in parts or LoraPart.EMBEDDING_B in parts:
            a, b = _pair(parts, LoraPart.EMBEDDING_A, LoraPart.EMBEDDING_B)
            yield from self._matrix(module, parts, a, b, is_transposed=True)
        elif self._names.find(f"{module}.weight"):
            self._check_chosen(module)
            a, b = _pair(parts, LoraPart.A, LoraPart.B)
            yield from self._matrix(module, parts, a, b, self._is_conv1d(module))
        elif expert := _EXPERT.fullmatch(module):
            yield from self._expert_of_stack(expert, *_pair(parts, LoraPart.A, LoraPart.B))
        else:
            yield from self._parameter(module, *_pair(parts, LoraPart.A, LoraPart.B))
        if tensor := next(iter(parts.values()), None):
            raise FormatError(f"{tensor.origins[0]!r} does not go with it, under this {ADAPTER_CONFIG}")

    def _check_chosen(self, module: str) -> None:
        """Raise if the config leaves the module out. An output may be, since it can follow its embedding."""
        name = f"{module}.weight"
        if is_output(name) or self._config.targets_parameter(name):
            return
        if setting := self._config.leaves_out(module):
            raise FormatError(f"peft would not load it, since {setting!r} in {ADAPTER_CONFIG} leaves it out")

    def _is_conv1d(self, module: str) -> bool:
        """Return whether the module stores [in, out]. peft lets its class overrule `fan_in_fan_out`."""
        if self._model_type is None:
            return self._config.fan_in_fan_out and not is_output(f"{module}.weight")
        has_conv1d = self._config.fan_in_fan_out or self._model_type in WITH_CONV1D
        return has_conv1d and bool(_CONV1D.fullmatch(module))

    def _matrix(self, module: str, parts: ModuleTensors, a: Tensor, b: Tensor, is_transposed: bool) -> Placed:
        """Yield the steps for a linear layer, a convolution or an embedding."""
        name = self._names.require(f"{module}.weight")
        key = f"{module}.weight" if self._config.targets_parameter(f"{module}.weight") else module
        scale = self._scaling(key, a, b)
        update = _update(a, b, scale, is_transposed)
        self._check_shape(name, (update.left.shape[0], *update.right.shape[1:]))
        yield name, update
        if self._config.use_dora:
            if LoraPart.MAGNITUDE not in parts:
                raise FormatError(
                    f"{ADAPTER_CONFIG} sets 'use_dora', but it has no {LoraPart.MAGNITUDE.value}"
                )
            yield name, Magnitude(_vector(parts.pop(LoraPart.MAGNITUDE), b.shape[0]), is_transposed)
        if self._config.lora_bias and LoraPart.BIAS in parts:
            name, bias = self._names.require(f"{module}.bias"), _vector(parts.pop(LoraPart.BIAS), b.shape[0])
            self._check_shape(name, b.shape[:1])
            one = Tensor("F32", (1, 1), in_memory(struct.pack("<f", 1)))
            yield name, LowRank(one, bias._replace(shape=(1, bias.elements)), scale)

    def _tokens(self, module: str, values: Tensor) -> Placed:
        name, indices = self._names.require(f"{module}.weight"), self._config.token_indices(module)
        if indices is None and is_output(name):  # An output that is tied follows the embedding.
            listed = self._config.trainable_token_indices
            indices = next(iter(listed.values()), None) if isinstance(listed, dict) else None
        rows, *width = self._shapes[name] or (0,)
        if not indices or len(set(indices)) < len(indices) or not 0 <= min(indices) <= max(indices) < rows:
            raise FormatError(f"'trainable_token_indices' must name different rows of the {rows} in {name!r}")
        if len(width) != 1 or values.shape != (len(indices), *width):
            raise FormatError(f"expected the shape {[len(indices), *width]}, found {list(values.shape)}")
        yield name, Rows(indices, values)

    def _expert_of_stack(self, expert: re.Match[str], a: Tensor, b: Tensor) -> Placed:
        """Yield the update for an expert that the adapter stores by itself, and the base in a stack."""
        module, experts, index, is_gate, is_up = expert[0], *expert.groups()
        stack = self._names.find(f"{experts}.{'gate_up_proj' if is_gate or is_up else 'down_proj'}")
        name = stack or self._names.require(f"{module}.weight")
        update = _update(a, b, self._scaling(module, a, b), False)
        rows = b.shape[0] * (2 if is_gate or is_up else 1)
        self._check_shape(name, (max((int(index) + 1, *self._shapes[name][:1])), rows, *a.shape[1:]))
        yield name, update._replace(first_row=int(index) * rows + (b.shape[0] if is_up else 0))

    def _parameter(self, module: str, a: Tensor, b: Tensor) -> Placed:
        """Yield the updates for one of `target_parameters`. Only the factors' shapes say which one."""
        keys = [f"{module}.{ending}" for ending in self._parameter_names]
        shapes = {key: self._parameter_shape(key) for key in keys if self._config.targets_parameter(key)}
        shapes = {key: shape for key, shape in shapes.items() if shape}
        if not shapes:
            self._names.require(f"{module}.weight")
        sides = sorted((*b.shape[:1], *a.shape[1:]))
        fitting = [key for key, shape in shapes.items() if len(shape) == 3 and sorted(shape[1:]) == sides]
        if len(fitting) != 1:
            found = ", ".join(f"{key!r} {list(shape)}" for key, shape in shapes.items())
            raise FormatError(
                f"factors of {list(a.shape)} and {list(b.shape)} must fit exactly one stack among {found}"
            )
        key = fitting[0]
        count, rows, columns = shapes[key]
        if is_stacked := len(b.shape) == 3 and b.shape[1] == count:  # Unsloth's [out, expert, rank]
            b = Reshape(b.shape, (b.shape[0], count * b.shape[2])).forward(b, as_floats)
        scale = self._scaling(key, a, b, count)
        is_transposed = self._square_is_transposed() if rows == columns else rows != b.shape[0]
        rank = a.shape[0] // count
        a_by_expert = Stack(count).undo([a._replace(shape=(count, rank, a.shape[1]))], as_floats)
        is_grouped = is_stacked or (min(rank, count) > 1 and self._is_grouped(key, b.shape, count))
        run_lengths = (rank if is_grouped else 1,) * count
        for index in range(count):
            (expert_b,) = Split(index, run_lengths, axis=1).apply([b], as_floats)
            yield from self._expert(key, index, a_by_expert[index], expert_b, scale, is_transposed)

    def _is_grouped(self, key: str, shape: Shape, experts: int) -> bool:
        """Return whether each expert's columns are contiguous in the B's of this shape."""
        if (stated := self._config.groups_columns_by_expert(key)) is not None:
            return stated
        if shape not in self._grouped:
            from apr.checkpoints.lora_order import is_grouped_by_expert

            factors = [parts[LoraPart.B] for _, parts in self._modules if LoraPart.B in parts]
            alike = [factor for factor in factors if factor.shape == shape]
            self._grouped[shape] = is_grouped_by_expert(alike[:_SAMPLED_FACTORS], experts)
        if (shown := self._grouped[shape]) is None:
            raise UnsupportedError(UNKNOWN_ORDER)
        return shown

    def _parameter_shape(self, key: str) -> Shape:
        """Return the parameter's shape as transformers holds it, or () if the base lacks it."""
        if name := self._names.find(key):
            return self._shapes[name]
        if name := self._names.find(f"{key}.weight"):  # gpt-oss, unpacked from MXFP4
            return Transpose().source_shape(self._shapes[name]) if len(self._shapes[name]) == 3 else ()
        module, _, ending = key.rpartition(".")
        parts, count = _FUSED.get(ending, ()), 0
        while parts and self._names.find(f"{module}.{count}.{parts[0]}.weight"):
            count += 1
        shape = self._shapes[self._names.require(f"{module}.0.{parts[0]}.weight")] if count else ()
        return (count, len(parts) * shape[0], *shape[1:]) if shape else ()

    def _expert(self, key: str, index: int, a: Tensor, b: Tensor, scale: float, flip: bool) -> Placed:
        """Yield one expert's update, in whichever form the base stores its experts."""
        as_parameter = self._names.find(key)
        if name := as_parameter or self._names.find(f"{key}.weight"):  # The second is stored transposed.
            update = _update(a, b, scale, flip if as_parameter else not flip)
            yield name, update._replace(first_row=index * update.left.shape[0])
            return
        module, _, ending = key.rpartition(".")
        update, parts = _update(a, b, scale, flip), _FUSED[ending]
        lengths = (update.left.shape[0] // len(parts),) * len(parts)
        for position, part in enumerate(parts):
            name = self._names.require(f"{module}.{index}.{part}.weight")
            self._check_shape(name, (lengths[0], *update.right.shape[1:]))
            yield name, update._replace(left=Split(position, lengths).apply([update.left], as_floats)[0])

    def _square_is_transposed(self) -> bool:
        """Return whether square experts get (BA)^T in place of BA. peft has changed this twice."""
        stored_transposed = self._model_type in WITH_TRANSPOSED_EXPERTS
        version = version_of(self._config.peft_version)
        if version == (0, 19, 0):
            return not stored_transposed
        return stored_transposed or version < (0, 19)

    def _scaling(self, key: str, a: Tensor, b: Tensor, experts: int = 1) -> float:
        rank = experts * self._config.rank(key)
        if a.shape[0] != rank or b.shape[1] != rank or b.elements != b.shape[0] * rank:
            raise FormatError(
                f"{ADAPTER_CONFIG} implies factors of rank {rank}, found {list(a.shape)} and {list(b.shape)}"
            )
        return self._scale * self._config.scaling(key)

    def _check_shape(self, name: str, shape: Shape) -> None:
        if self._shapes[name] != shape:
            raise FormatError(
                f"it is for a tensor of the shape {list(shape)}, but the base's {name!r} has "
                f"{list(self._shapes[name])}; is the adapter for another model?"
            )


def _pair(parts: ModuleTensors, *wanted: LoraPart) -> list[Tensor]:
    for part in wanted:
        if part not in parts:
            raise FormatError(f"its module has no {part.value}")
        if len(parts[part].shape) < 2:
            raise FormatError(f"{part.value} must be a matrix, found the shape {list(parts[part].shape)}")
    return [parts.pop(part) for part in wanted]


def _update(a: Tensor, b: Tensor, scale: float, is_transposed: bool) -> LowRank:
    """Return the step that adds scale * B @ A. A convolution's B has further axes of length 1."""
    b = Reshape(b.shape, b.shape[:2]).forward(b, as_floats)
    if is_transposed and len(a.shape) == 2:
        return LowRank(transposed(a), transposed(b), scale)
    return LowRank(b, a, scale)


def _vector(tensor: Tensor, length: int) -> Tensor:
    if tensor.elements != length:
        raise FormatError(f"{tensor.origins[0]!r} must have {length} values, found {list(tensor.shape)}")
    return tensor
