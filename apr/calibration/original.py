"""The original model's stream through one layer, and what the quantized streams need to know of it."""

from collections import defaultdict
from collections.abc import Collection

import torch

from apr.calibration.layer_run import LayerRun
from apr.calibration.trace import Addition, NormedAddition, Trace
from apr.runner.layer import Observer
from apr.runner.matrices import Matrix
from apr.runner.spill import Spilled
from apr.runner.streams import Batch, Stream

KEPT = torch.bfloat16  # for what only the statistics will read, where its noise averages out

ByBatch = dict[Matrix, dict[int, Spilled]]


class OriginalPass(LayerRun):
    """Runs the original stream through a layer. Any number of quantized streams can then be paired with it.

    It keeps what the groups with a `wanted` matrix need. `routers` repeat their original choices in the
    quantized streams, so that an expert's tokens pair up.
    """

    def __init__(
        self, trace: Trace, stream: Stream, wanted: Collection[Matrix], routers: Collection[Matrix]
    ) -> None:
        super().__init__(trace.layer, trace.norms)
        self.trace, self._stream, self._spill = trace, stream, trace.layer.spill
        self.seen: ByBatch = defaultdict(dict)  # inputs or outputs, by each group's first matrix
        self.routes: ByBatch = {router: {} for router in routers}
        self._leaders = {group[0] for stage in trace.stages_with(wanted) for group in stage}
        writers = {matrix: each for matrix, each in trace.additions.items() if matrix in self._leaders}
        self._written = {each.i for each in writers.values()}
        # A plain addition's residual is kept inside its matrix's outputs. These residuals are kept apart.
        self._kept_apart = {
            each.i
            for matrix, each in writers.items()
            if isinstance(each, NormedAddition) or matrix.expert is not None
        }
        # These are by an addition's i and a batch's number.
        self.before: dict[tuple[int, int], Spilled] = {}  # residual[i]
        self.energy_after: dict[tuple[int, int], torch.Tensor] = {}  # |residual[i + 1]|² of each token

    def run(self, watch: Observer | None = None) -> Stream:
        """Return the original stream after the layer."""
        batches = [self._keep(number, batch, watch) for number, batch in enumerate(self._stream.batches)]
        return Stream(self._stream.layer + 1, batches)

    def _keep(self, number: int, batch: Batch, watch: Observer | None) -> Batch:
        def keep(matrix: Matrix, x: torch.Tensor) -> torch.Tensor:
            product = self.layer.product(x, matrix)
            if matrix in self.routes:
                self.routes[matrix][number] = self._spill.store(product)
            if matrix in self._leaders:
                addition = self.trace.additions.get(matrix)
                if isinstance(addition, Addition) and matrix.expert is None:
                    kept = product.add(self.residuals[addition.i], alpha=1 / addition.factor)
                else:
                    kept = (product if matrix in self.trace.by_outputs else x).to(KEPT)
                self.seen[matrix][number] = self._spill.store(kept)
            return product

        state = self.run_batch(batch, keep, watch)
        for i in self._written:
            self.energy_after[i, number] = self.residuals[i + 1].norm(dim=-1).square()
        for i in self._kept_apart:
            self.before[i, number] = self._spill.store(self.residuals[i])
        return batch.with_state(state, self._spill)
