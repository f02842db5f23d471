"""Runs a layer, and sees its residual stream and its experts' routing on the way."""

from contextlib import ExitStack
from typing import Any

import torch

from apr.calibration.norms import NormPlace, Norms
from apr.calibration.routing import Routing, module_of_experts
from apr.runner.layer import Layer, Observer
from apr.runner.matrices import Matrix
from apr.runner.streams import Batch, State


class LayerRun:
    """Runs batches through a layer, and sees the residual stream at these `norms`."""

    def __init__(self, layer: Layer, norms: Norms) -> None:
        self.layer, self.norms = layer, norms
        self.residuals: list[torch.Tensor] = []  # in the latest batch, before and after each branch
        self.routing: Routing | None = None  # in the latest batch
        self._experts_module = module_of_experts(layer)

    def run_batch(self, batch: Batch, observe: Observer, watch: Observer | None = None) -> State:
        """Run one batch. `observe` sees only a matrix's first use, and `watch` sees every use."""
        state, used = batch.state(), set()
        shape, place, self.residuals = state[0].shape, self.norms.place, []

        def at_first_use(matrix: Matrix, x: torch.Tensor) -> object:
            if watch:
                watch(matrix, x)
            is_first = matrix not in used
            used.add(matrix)
            return observe(matrix, x) if is_first else None

        def note(residual: torch.Tensor) -> None:
            if residual.shape == shape:
                self.residuals.append(residual.reshape(-1, shape[-1]))

        def note_norm(_: object, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
            if place is NormPlace.AFTER_BRANCH:
                note(self.residuals[-1].view(shape) + output)
            elif inputs:
                note(inputs[0])
            if place is NormPlace.AFTER_SUM:
                note(output)

        def note_routing(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            self.routing = Routing.of_call([*args, *kwargs.values()])

        if place is not NormPlace.BEFORE_BRANCH:
            note(state[0])
        with torch.no_grad(), ExitStack() as hooks:
            for norm in self.norms.modules:
                hooks.enter_context(norm.register_forward_hook(note_norm))
            if self._experts_module is not None:
                hooks.enter_context(
                    self._experts_module.register_forward_pre_hook(note_routing, with_kwargs=True)
                )
            state = self.layer.forward(batch, state, at_first_use)
        if place is NormPlace.BEFORE_BRANCH:
            note(state[0])
        return state
