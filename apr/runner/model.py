"""Running any decoder or encoder that transformers describes, with one layer's weights in memory at a time.

    runner = ModelRunner(source, job).load()
    stream = runner.start(tokens)
    for index in range(runner.depth):
        with runner.layer(index) as layer:
            stream = layer.run(stream)
    logits = runner.logits(stream.batches[0].tokens, stream.batches[0].hidden())

There is no forward pass here. The model's own runs with stand-ins for its layers, which record their
arguments, and each real layer is later called with those. A model with a `pooling` gives `vectors` in
place of `logits`.
"""

import copy
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager, suppress
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from apr.constants import MIB
from apr.errors import FormatError, UnsupportedError, located
from apr.formats.huggingface.config import Files
from apr.runner.device import CPU, choose_device
from apr.runner.layer import Layer, Stop, check_finite
from apr.runner.matrices import Matrix, find_matrices
from apr.runner.passages import Task
from apr.runner.pooling import Pooling, task_of
from apr.runner.pretrained import is_encoder, read_pretrained, translating_errors
from apr.runner.products import Intercept, Precision, linear
from apr.runner.skeleton import build_skeleton, compute_buffers, find_layers, set_tensor
from apr.runner.spill import Spill, map_leaves
from apr.runner.streams import Batch, Call, Placeholder, State, Stream
from apr.runner.weights import Weights
from apr.tensors.job import Job
from apr.tensors.source import Source, Tensor

BATCH_TOKENS = 1024
_TENSORS_IN_A_BATCH = 4  # about how many of the widest activations a layer holds at once
_BLOCK_ELEMENTS = 1 << 21  # The output layer is decoded in pieces of this size.


class ModelRunner:
    """A source as a model. Opening it checks its tensors against its config, and reads no weights."""

    def __init__(self, source: Source, job: Job, precision: Precision = Precision.EXACT) -> None:
        self.name, self.device, self._steps = source.name, CPU, job.steps
        self.device_note: str | None = None
        self._is_loaded = False
        self._precision = precision
        self.spill = Spill(encrypted=source.confidential)
        with located(source.name):
            self.source, config, self.tokenizer, self._generation = read_pretrained(source, as_exported=True)
            source.allow_decoding(sum(data.size for data in source.contents()))
            files = Files(self.source.files)
            task, self.is_encoder = task_of(config, files), is_encoder(config)
            with translating_errors("its config and weights"):
                self.model = model = build_skeleton(config, task)
                self.weights = Weights(model, self.source.tensors, job)
                self.pooling = None if task is Task.PREDICT else Pooling(task, model, self.tokenizer, files)
            self._prefix, self._layers = find_layers(model)
            table = model.get_input_embeddings() if self.pooling else model.get_output_embeddings()
            if table is None:
                raise UnsupportedError(f"{type(model).__name__} has no output layer")
        self.depth = len(self._layers)
        self.vocabulary_size: int = len(table.weight)
        self.width: int = table.weight.shape[1]

    @functools.cached_property
    def outlines(self) -> list[list[Matrix]]:
        """Each layer's matrices, with their shapes and no values."""
        return [
            list(find_matrices(module, f"{self._prefix}.{index}", self.weights, self.spill))
            for index, module in enumerate(self._layers)
        ]

    @property
    def layer_memory(self) -> int:
        """About the most bytes that a layer's weights and one batch's activations take."""

        def elements(index: int) -> int:
            own, spilled = self._tensors_of_layer(index), self.weights.read_by_expert
            held: int = sum(tensor.numel() for name, tensor in own.items() if name not in spilled)
            widest = max((max(each.view.shape) for each in self.outlines[index]), default=0)
            return held + _TENSORS_IN_A_BATCH * BATCH_TOKENS * widest

        return 4 * max(map(elements, range(self.depth)))

    @property
    def end_tokens(self) -> set[int]:
        """The tokens at which the model stops writing, by any of its files."""
        holders = self._generation, self.model.config.get_text_config(), self.tokenizer
        named = (getattr(holder, "eos_token_id", None) for holder in holders)
        return {int(token) for tokens in named if tokens is not None for token in np.ravel(tokens)}

    def load(self, device: str | None = None, reserved: int = 0) -> Self:
        """Get ready on a device, and try the first layer. The caller needs `reserved` bytes there too."""
        if self._is_loaded:
            return self
        _keep_freed_memory()
        self.device, self.spill.room, self.device_note = choose_device(device, self.layer_memory + reserved)
        if self.device_note:
            self._steps.note(self.device_note)
        self.weights.device = self.device
        with located(self.name):
            with translating_errors("its config and weights"):
                compute_buffers(self.model, self.device)
            self._streamed = self._load_outside_layers()
        self._result_count, self._is_loaded = self._try_first_layer(), True
        return self

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "ModelRunner":
        """Return a copy of this runner in which these tensors replace those of `source`."""
        other = copy.copy(self)
        other.weights = copy.copy(self.weights)
        other.weights.tensors = {**self.weights.tensors, **tensors}
        return other

    def start(self, tokens: NDArray[np.int64], batch_tokens: int = BATCH_TOKENS) -> Stream:
        """Return the input of the first layer, for sequences of equal length.

        A `pooling` first cuts them into passages.
        """
        batches = torch.from_numpy(tokens).split(max(1, batch_tokens // tokens.shape[1]))
        return self.start_batches(map(self.pooling.passages, batches) if self.pooling else batches)

    def start_with(self, tensors: Mapping[str, Tensor], tokens: NDArray[np.int64]) -> Stream:
        """Return what `start` would, if these tensors replaced those of `source` outside the layers."""
        other = self.with_tensors(tensors)
        held = {  # The copy shares these with this runner. It reads all others from its own source.
            name: value
            for name, value in self.model.state_dict().items()
            if name not in self._streamed.values() and tensors.keys() & self.weights.origins(name)
        }
        try:
            for name in held:
                set_tensor(self.model, name, other.weights.load(name))
            return other.start(tokens)
        finally:
            for name, value in held.items():
                set_tensor(self.model, name, value)

    def start_batches(self, batches: Iterable[torch.Tensor]) -> Stream:
        """Return the input of the first layer, for batches of tokens that the model reads as they are."""
        return Stream(0, [self._record(tokens.to(self.device), self.depth) for tokens in batches])

    @contextmanager
    def layer(self, index: int) -> Iterator[Layer]:
        """Load a layer's weights as float32, and drop them afterwards."""
        module, prefix = self._layers[index], f"{self._prefix}.{index}"
        empty = self._tensors_of_layer(index)
        with located(self.name):
            for name in empty:
                is_spilled = name in self.weights.read_by_expert
                value = self.stand_in(empty[name].shape, 1) if is_spilled else self.weights.load(name)
                set_tensor(self.model, name, value)
            layer = Layer(index, module, prefix, self.weights, self.spill, self._precision, self.look_up)
            try:
                yield layer
            finally:
                layer.release()
                for name, tensor in empty.items():
                    set_tensor(self.model, name, tensor)

    def logits(self, tokens: torch.Tensor, hidden: torch.Tensor, kept: slice = slice(None)) -> torch.Tensor:
        """Return the logits at the `kept` positions, given the last layer's output. Gradients flow to it."""
        logits = self._finish(tokens, hidden, lambda inputs: inputs[:, kept]).logits
        with located(self.name):
            check_finite(logits, "a logit")
        return logits

    def vectors(self, tokens: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        """Return each passage's embedding or scores, given the last layer's output. Gradients flow to it."""
        assert self.pooling
        output = self._forward(tokens, lambda *_, **__: self._as_result(hidden))
        with located(self.name), translating_errors("its pooling"):
            check_finite(vectors := self.pooling.vectors(output), "an embedding or a score")
        return vectors

    def output_inputs(self, tokens: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        """Return what the output matrix multiplies: the last layer's output after the final norm."""
        seen = []

        def keep(inputs: torch.Tensor) -> None:
            seen.append(inputs)
            raise Stop

        with suppress(Stop):
            self._finish(tokens, hidden, keep)
        return seen[0]

    def look_up(self, tokens: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
        """Return `table[tokens]`, even for a matrix that stays in the source."""
        if (name := self._streamed.get(table.data_ptr())) is None:
            return table[tokens]
        rows, places = tokens.unique(return_inverse=True)
        if rows[-1] >= len(table):
            raise FormatError(f"tensor {name!r} has {len(table):,} rows, and row {int(rows[-1]):,} is needed")
        return self.weights.rows(name, [range(row, row + 1) for row in rows.tolist()])[places]

    def multiply(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """Return `x @ weight.T + bias`, even for a matrix that stays in the source."""
        if weight.data_ptr() not in self._streamed:
            return linear(x, weight, bias, self._precision)
        x, result = x.contiguous(), x.new_empty((*x.shape[:-1], len(weight)))
        for place, rows in self.streamed_rows(weight):
            result[..., place] = linear(x, rows, None, self._precision)
        return result if bias is None else result.add_(bias)

    def streamed_rows(self, weight: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
        """Yield a matrix that stays in the source, a few rows at a time. Any other matrix yields nothing."""
        if name := self._streamed.get(weight.data_ptr()):
            step = max(1, _BLOCK_ELEMENTS // weight.shape[1] // 64) * 64
            for first in range(0, len(weight), step):
                stop = min(first + step, len(weight))
                yield slice(first, stop), self.weights.rows(name, [range(first, stop)])

    def stand_in(self, shape: torch.Size, stored_axes: int = 0) -> torch.Tensor:
        """Return NaNs that take no memory. Any use of their values ends in an error, not a wrong result.

        Each place along the first `stored_axes` has an address of its own.
        """
        stored = (*shape[:stored_axes], *[1] * (len(shape) - stored_axes))
        return torch.full(stored, math.nan, device=self.device).expand(shape)

    def _stays_in_source(self, name: str) -> bool:
        """Return whether a parameter is read by row: a lookup table, or a matrix outside the layers."""
        path, _, attribute = name.rpartition(".")
        in_layer = name.startswith(f"{self._prefix}.")
        kinds = torch.nn.Embedding if in_layer else torch.nn.Embedding | torch.nn.Linear
        module = self.model.get_submodule(path)
        if self.is_encoder and module is not self.model.get_input_embeddings():
            return False  # Its other matrices are small, and DeBERTa passes one to its layers.
        is_matrix = attribute == "weight" and isinstance(module, kinds)
        return is_matrix and self.weights.can_read_by_row(name)

    def _tensors_of_layer(self, index: int) -> dict[str, torch.Tensor]:
        """Return the parameters and buffers that are loaded and dropped with a layer."""
        tensors = self._layers[index].state_dict(prefix=f"{self._prefix}.{index}.")
        return {name: tensor for name, tensor in tensors.items() if not self._stays_in_source(name)}

    def _load_outside_layers(self) -> dict[int, str]:
        """Load the small weights. Return those that stay in the source, by their stand-ins' addresses."""
        streamed = {}
        for name, empty in self.model.state_dict().items():
            if self._stays_in_source(name):
                set_tensor(self.model, name, value := self.stand_in(empty.shape))
                streamed[value.data_ptr()] = name
            elif not name.startswith(f"{self._prefix}."):
                set_tensor(self.model, name, self.weights.load(name))
        return streamed

    def _try_first_layer(self) -> int | None:
        """Run layer 0 on a few tokens. Return the length of its result, or None if that is not a tuple."""
        tokens = torch.arange(4, device=self.device)[None] % self.vocabulary_size
        batch, results = self._record(tokens, 1), []
        with (
            self.layer(0) as layer,
            layer.module.register_forward_hook(lambda *call: results.append(call[2])),
        ):
            layer.run(Stream(0, [batch]))
        return len(results[0]) if isinstance(results[0], tuple | list) else None

    def _as_result(self, hidden: torch.Tensor) -> Any:
        count = self._result_count
        return hidden if count is None else (hidden, *map(Placeholder, range(1, count)))

    def _record(self, tokens: torch.Tensor, depth: int) -> Batch:
        """Embed the tokens, and record the arguments with which the first `depth` layers are called."""
        calls: list[Call] = []
        state: State = {}
        stored: dict[int, tuple[torch.Tensor, Any]] = {}  # It keeps each tensor alive, and so its id unique.
        previous: torch.Tensor | None = None
        not_sequential = UnsupportedError(
            "its layers do not simply follow each other, so none can be run alone"
        )

        def store(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                if id(leaf) not in stored:
                    if leaf.isnan().any():
                        raise not_sequential
                    stored[id(leaf)] = leaf, self.spill.store(leaf)
                return stored[id(leaf)][1]
            if not isinstance(leaf, Placeholder | int | float | str | None):
                raise not_sequential
            return leaf

        def record(index: int, /, *args: Any, **kwargs: Any) -> Any:
            nonlocal previous
            hidden, *args_after = args or [kwargs.pop("hidden_states")]
            if index != len(calls) or (previous is not None and hidden.data_ptr() != previous.data_ptr()):
                raise not_sequential
            state.setdefault(0, hidden)
            for keyword, value in kwargs.items():
                if isinstance(value, MutableMapping) and not value:  # Layers will fill it for later ones.
                    state[keyword], kwargs[keyword] = value, Placeholder(keyword)
            calls.append(Call(*map_leaves(store, ((Placeholder(0), *args_after), kwargs))))
            if len(calls) == depth:
                raise Stop
            previous = self.stand_in(hidden.shape)
            return self._as_result(previous)

        with torch.no_grad(), suppress(Stop):
            self._forward(tokens, record)
        with located(self.name):
            if len(calls) < depth:
                raise not_sequential
            check_finite(state[0], "the embedding of a token")
        return Batch(tokens, calls, {}).with_state(state, self.spill)

    def _finish(self, tokens: torch.Tensor, hidden: torch.Tensor, before_output: Callable[[Any], Any]) -> Any:
        """Run what follows the layers on `hidden`. `before_output` may replace the output layer's input."""
        output = self.model.get_output_embeddings()
        with output.register_forward_pre_hook(lambda _, inputs: before_output(inputs[0])):
            return self._forward(tokens, lambda *_, **__: self._as_result(hidden))

    def _forward(self, tokens: torch.Tensor, stand_in: Callable[..., Any]) -> Any:
        """Run the model's forward pass, with `stand_in(index, ...)` in place of each layer."""
        for index, module in enumerate(self._layers):
            module.forward = functools.partial(stand_in, index)
        try:
            with (
                located(self.name),
                translating_errors("its model"),
                Intercept(self.multiply, self.look_up),
            ):
                more = self.pooling.arguments(tokens) if self.pooling else {}
                return self.model(input_ids=tokens, use_cache=False, return_dict=True, **more)
        finally:
            for module in self._layers:
                del module.forward


def _keep_freed_memory() -> None:
    """Spare each batch the page faults of fresh memory, which are a tenth of a small model's time.

    glibc keeps twice as much as the largest block that has been freed, if that block is below 32 MiB.
    """
    torch.empty(31 * MIB, dtype=torch.uint8)
