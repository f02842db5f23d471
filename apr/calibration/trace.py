"""What one run of a layer shows of its structure: the order of its matrices, and where their outputs go."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch

from apr.architectures.decoder import ResidualStream
from apr.calibration.layer_run import LayerRun
from apr.calibration.norms import NormPlace, Norms, fitted_factor, fitted_gains, guessed_norms
from apr.calibration.routing import Routing, routed_matrices
from apr.runner.layer import Layer
from apr.runner.matrices import Matrix
from apr.runner.products import linear
from apr.runner.spill import map_leaves
from apr.runner.streams import Batch

Group = list[Matrix]
"""A group's matrices share their inputs, as Q, K and V do. Each expert is a group of its own."""


class ProductCall(NamedTuple):
    """A matrix's first use in the run."""

    matrix: Matrix
    inputs: torch.Tensor
    product: torch.Tensor
    residual: int  # the number of the latest residual before it


class Addition(NamedTuple):
    """residual[i + 1] = residual[i] + factor * output, for the stream's values within a layer.

    For experts, the output is the weighted sum of theirs.
    """

    i: int
    factor: float


class NormedAddition(NamedTuple):
    """residual[i + 1] = residual[i] + gains * output / rms(output), with a gain for each channel."""

    i: int
    gains: torch.Tensor


class Sublayer(NamedTuple):
    """A child of the layer, such as its attention, whose result is just the output of its last matrix."""

    module: torch.nn.Module
    matrices: Collection[Matrix]
    norm: torch.nn.Module | None  # one whose output nothing else reads
    bias: torch.Tensor | None  # of the last matrix
    padding: int | None  # how many Nones follow the output, if the result is a tuple


class Trace(LayerRun):
    """Runs a `probe` of a few tokens through a layer. Its own `probe` is then ready for the next layer.

    `stated` is what the model's family says of its residual stream. If that names no writers, numerical fits
    find the norms' place and the matrices that write to the stream.
    """

    def __init__(self, layer: Layer, probe: Batch, stated: ResidualStream | None) -> None:
        children = dict(layer.module.named_children())
        names = set(stated.writers.values()) if stated else set()
        if not names or not names <= children.keys():  # transformers may rename a norm.
            stated = None
        norms = Norms([children[name] for name in names]) if stated else guessed_norms(layer, probe)
        super().__init__(layer, norms)
        calls, results = self._run_probe(probe)
        self.stages = list(_stages(layer, calls))  # The groups of one stage are experts, which take turns.
        alone = {group[0] for stage in self.stages for group in stage if len(group) == 1}
        dense = [call for call in calls if call.matrix in alone and call.matrix.expert is None]
        self.additions: dict[Matrix, Addition | NormedAddition] = dict(
            _normed_additions(dense, self.residuals)
            if norms.place is NormPlace.AFTER_BRANCH
            else _additions(layer, dense, self.residuals, stated)
        )
        self.sublayers = dict(_sublayers(layer, dense, results, stated))  # by their last matrix
        self.routed: Collection[Matrix] = ()  # the experts' matrices, if `routing` describes their tokens
        experts = routed_matrices(layer)
        routed = [call for call in calls if call.matrix in experts]
        if self.routing and routed and _follow_routing(routed, self.routing):
            self.routed = experts
            if addition := _addition_of_experts(routed, self.routing, self.residuals):
                last = routed[-1].matrix.name
                self.additions |= {matrix: addition for matrix in self.routed if matrix.name == last}
        narrow = {matrix for matrix in alone if 2 * matrix.outputs < matrix.inputs}
        # The drift of these is measured in their outputs, to include the residual's or because it is cheaper.
        self.by_outputs = narrow.union(self.additions)

    def _run_probe(self, probe: Batch) -> tuple[list[ProductCall], list[tuple[str, Any]]]:
        """Return the products, and what each child of the layer returned at each call."""
        calls: list[ProductCall] = []
        results: list[tuple[str, Any]] = []

        def note_product(matrix: Matrix, x: torch.Tensor) -> torch.Tensor:
            calls.append(ProductCall(matrix, x, linear(x, matrix.weight), len(self.residuals) - 1))
            return calls[-1].product.clone()

        def note_result(name: str, _: object, __: object, result: Any) -> None:
            results.append((name, map_leaves(lambda x: x.clone() if torch.is_tensor(x) else x, result)))

        with ExitStack() as hooks:
            # A sublayer may fill a dict that layers share, and can then never be skipped.
            if not any(isinstance(key, str) for key in probe.stored):
                for name, child in self.layer.module.named_children():
                    hooks.enter_context(child.register_forward_hook(partial(note_result, name)))
            self.probe = probe.with_state(self.run_batch(probe, note_product), self.layer.spill)
        return calls, results

    def before(self, matrix: Matrix) -> set[Matrix]:
        """Return the matrices of the stages that come before this one's."""
        stages = ({each for group in stage for each in group} for stage in self.stages)
        return set().union(*itertools.takewhile(lambda stage: matrix not in stage, stages))

    def leaders_beside(self, leader: Matrix) -> list[Matrix]:
        """Return the first matrix of each group in this one's stage, or none if the layer never uses it."""
        stages = ([group[0] for group in stage] for stage in self.stages)
        return next((leaders for leaders in stages if leader in leaders), [])

    def stages_with(self, wanted: Collection[Matrix]) -> list[list[Group]]:
        stages = (
            [group for group in stage if any(each in wanted for each in group)] for stage in self.stages
        )
        return [stage for stage in stages if stage]


def _stages(layer: Layer, calls: Sequence[ProductCall]) -> Iterator[list[Group]]:
    stages: list[tuple[torch.Tensor, list[str]]] = []
    for matrix, x, _, _ in calls:
        if not any(matrix.name in names for _, names in stages):
            shared = [names for inputs, names in stages if matrix.expert is None and inputs.is_set_to(x)]
            if shared:
                shared[0].append(matrix.name)
            else:
                stages.append((x, [matrix.name]))
    for _, names in stages:
        by_expert = defaultdict(list)
        for name, matrix in itertools.product(names, layer.matrices):
            if matrix.name == name:
                by_expert[matrix.expert].append(matrix)
        yield list(by_expert.values())


def _additions(
    layer: Layer,
    calls: Sequence[ProductCall],
    residuals: Sequence[torch.Tensor],
    stated: ResidualStream | None,
) -> Iterator[tuple[Matrix, Addition]]:
    for matrix, _, product, i in calls:
        if not 0 <= i < len(residuals) - 1:
            continue
        if stated:
            factor = stated.scale if _module_path(layer, matrix) in stated.writers else None
        else:
            factor = fitted_factor(product, residuals[i + 1] - residuals[i])
        if factor:
            yield matrix, Addition(i, factor)


def _normed_additions(
    calls: Sequence[ProductCall], residuals: Sequence[torch.Tensor]
) -> Iterator[tuple[Matrix, NormedAddition]]:
    """Pair each norm with the last product before it."""
    for matrix, _, product, i in {call.residual: call for call in calls}.values():
        if i + 1 < len(residuals) and product.shape == residuals[i].shape:
            yield matrix, NormedAddition(i, fitted_gains(product, residuals[i + 1] - residuals[i]))


def _follow_routing(calls: Sequence[ProductCall], routing: Routing) -> bool:
    """Return whether the experts of the first stack got the tokens that the routing gives them."""
    first_stack = (call for call in calls if call.matrix.name == calls[0].matrix.name)
    return all(torch.equal(x, routing.inputs[routing.share_of(matrix)[0]]) for matrix, x, _, _ in first_stack)


def _addition_of_experts(
    calls: Sequence[ProductCall], routing: Routing, residuals: Sequence[torch.Tensor]
) -> Addition | None:
    """Return how the weighted sum of the experts' outputs is added to the residual stream, if it alone is."""
    last, _, _, i = calls[-1]
    if not 0 <= i < len(residuals) - 1:
        return None
    total = routing.inputs.new_zeros(len(routing.inputs), last.outputs)
    for matrix, _, product, _ in calls:
        if matrix.name == last.name:
            tokens, weights = routing.share_of(matrix)
            total.index_add_(0, tokens, product * weights[:, None])
    factor = fitted_factor(total, residuals[i + 1] - residuals[i])
    return Addition(i, factor) if factor else None


def _sublayers(
    layer: Layer,
    calls: Sequence[ProductCall],
    results: Sequence[tuple[str, Any]],
    stated: ResidualStream | None,
) -> Iterator[tuple[Matrix, Sublayer]]:
    """Find the children that were called once, and returned one matrix's output to the last bit."""
    names = [name for name, _ in results]
    for name, result in results:
        output, *rest = result if isinstance(result, tuple) else (result,)
        inside = {each for each in layer.matrices if each.name.startswith(f"{layer.prefix}.{name}.")}
        last = next((call for call in reversed(calls) if call.matrix in inside), None)
        if last is None or names.count(name) > 1 or any(each is not None for each in rest):
            continue
        if not last.matrix.name.endswith(".weight") or getattr(output, "ndim", 0) != 3:
            continue
        bias = getattr(layer.module.get_submodule(_module_path(layer, last.matrix)), "bias", None)
        if torch.equal(output.flatten(0, 1), last.product if bias is None else last.product + bias):
            padding = len(rest) if isinstance(result, tuple) else None
            norm_name = stated and stated.writers.get(_module_path(layer, last.matrix))
            norm = layer.module.get_submodule(norm_name) if norm_name else None
            yield last.matrix, Sublayer(layer.module.get_submodule(name), inside, norm, bias, padding)


def _module_path(layer: Layer, matrix: Matrix) -> str:
    return matrix.name.removeprefix(f"{layer.prefix}.").removesuffix(".weight")
