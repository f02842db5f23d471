"""The parameters of a transformers model, read from a source when they are needed."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from apr.errors import FormatError, located, some_of
from apr.tensors.job import Job, Task
from apr.tensors.recoded import recoded
from apr.tensors.source import Tensor


@dataclass(eq=False)
class _Rule:
    """How transformers makes a parameter, or several, from tensors of a checkpoint."""

    name: str
    converter: Any  # None if the tensor is only renamed
    origins: dict[str, list[str]] = field(default_factory=dict)  # by the converter's pattern that they match


class Weights:
    """Follows transformers' own rules for renaming, stacking and joining a checkpoint's tensors.

    A parameter that is missing or has the wrong shape is an error at once, before any is read.
    """

    def __init__(self, model: Any, tensors: Mapping[str, Tensor], job: Job, device: torch.device) -> None:
        self._model = model
        self._job = Job(job.threads)
        self._device = device
        self._expected = model.state_dict()
        self._rules: dict[str, _Rule] = {}
        self.tensors = tensors
        for rule in self._find_rules():
            for name, value in self._apply(rule, self._shape_only).items():
                if name in self._expected:
                    self._check_shape(name, value, rule)
                    self._rules[name] = rule
        for pair in model.all_tied_weights_keys.items():
            for name, other in (pair, pair[::-1]):
                if name not in self._rules and other in self._rules:
                    self._rules[name] = self._rules[other]
        if missing := [name for name in self._expected if name not in self._rules]:
            raise FormatError(f"{type(model).__name__} needs tensors that it lacks: {some_of(missing)}")

    def names(self) -> list[str]:
        return list(self._expected)

    def origins(self, name: str, expert: int | None = None) -> tuple[str, ...]:
        """The source's tensors that make up a parameter, or one expert of it, in the order of its rows."""
        groups, count = self._rules[name].origins.values(), len(self._expected[name])
        if expert is not None and all(len(group) == count for group in groups):
            return tuple(group[expert] for group in groups)
        return tuple(origin for group in groups for origin in group)

    def is_stored_whole(self, name: str) -> bool:
        """Whether the parameter is one tensor of the source, unchanged."""
        return self._rules[name].converter is None

    def load(self, name: str) -> torch.Tensor:
        rule = self._rules[name]
        values = self._apply(rule, self._read)
        value = values[name] if name in values else values[rule.name]
        return value.to(self._device, self._expected[name].dtype).contiguous()

    def rows(self, name: str, runs: list[range]) -> torch.Tensor:
        """Some rows of a matrix that is stored whole."""
        (origin,) = self.origins(name)
        width = self.tensors[origin].shape[1]
        spans = [(run.start * width, run.stop * width) for run in runs]
        return self._read_floats(origin, spans).view(-1, width).to(self._device)

    def _find_rules(self) -> Iterator[_Rule]:
        transforms = get_model_conversion_mapping(self._model)
        renamings = [item for item in transforms if isinstance(item, loading.WeightRenaming)]
        converters = [item for item in transforms if isinstance(item, loading.WeightConverter)]
        by_pattern = {pattern: item for item in converters for pattern in item.source_patterns}
        context = (self._model.base_model_prefix, self._expected)
        rules: dict[str, _Rule] = {}
        for origin in sorted(self.tensors, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(origin, renamings, converters, *context)
            if name not in self._expected:
                name, pattern = loading.rename_source_key(origin, [], [], *context)
            if name in self._expected:
                rule = rules.setdefault(name, _Rule(name, by_pattern.get(pattern)))
                rule.origins.setdefault(pattern or "", []).append(origin)
        for rule in rules.values():
            order = rule.converter.source_patterns if rule.converter else [""]
            rule.origins = {pattern: rule.origins[pattern] for pattern in order if pattern in rule.origins}
            yield rule

    def _apply(self, rule: _Rule, read: Any) -> dict[str, torch.Tensor]:
        if rule.converter is None:
            return {rule.name: read(rule.origins[""][0])}
        converter = copy.deepcopy(rule.converter)
        for pattern, origins in rule.origins.items():
            for origin in origins:
                converter.add_tensor(rule.name, origin, pattern, read(origin))
        values = converter.convert(rule.name, model=self._model, config=self._model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in values.items()}

    def _check_shape(self, name: str, value: torch.Tensor, rule: _Rule) -> None:
        if value.shape != self._expected[name].shape:
            origins = [origin for group in rule.origins.values() for origin in group]
            raise FormatError(
                f"tensor {some_of(origins, 1)}: its config needs the shape "
                f"{list(self._expected[name].shape)}, found {list(value.shape)}"
            )

    def _shape_only(self, origin: str) -> torch.Tensor:
        with located(f"tensor {origin!r}"):
            self.tensors[origin].decodable_type()
        return torch.empty(self.tensors[origin].shape, device="meta")

    def _read(self, origin: str) -> torch.Tensor:
        tensor = self.tensors[origin]
        dtype = tensor.decodable_type()
        if dtype.floating or dtype.quantized:
            return self._read_floats(origin, [(0, tensor.elements)]).view(tensor.shape)
        return torch.from_numpy(np.frombuffer(tensor.data.read(), dtype.numpy).reshape(tensor.shape).copy())

    def _read_floats(self, origin: str, spans: list[tuple[int, int]]) -> torch.Tensor:
        """Ranges of a tensor's elements as float32, one after another."""
        data = recoded(self.tensors[origin], "F32", f"tensor {origin!r}").data
        values = torch.empty(sum(stop - start for start, stop in spans))
        rest, tasks = values.numpy().view(np.uint8).data, []
        for start, stop in spans:
            data.expect(4 * start, 4 * stop)
            for first, last in data.pieces(4 * start, 4 * stop):
                tasks.append(Task(rest[: last - first], first, last))
                rest = rest[last - first :]
        self._job.run(tasks, 4 * len(values), lambda task: data.read_into(task.start, task.subject))
        return values
