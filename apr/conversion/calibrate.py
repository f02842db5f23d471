"""The encode stage's other encoder, which rounds by running the model on a text. Only it imports torch."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from apr.conversion.labels import label_calibration
from apr.dtypes import DTYPES
from apr.errors import QuantizationError, needs_extra, some_of
from apr.planning.policy import Policy
from apr.storage.sinks import Sink
from apr.tensors.job import Job
from apr.tensors.source import Source
from apr.tensors.target import Target

_WORK_SUFFIX = ".calibration"
_UNKNOWN_HASH = "0" * 64  # It gives a dry run the right size.


@contextmanager
def calibrated(
    encoded: Source,
    mapped: Source,
    original: Source,
    policy: Policy,
    target: Target,
    destination: str | Sink,
    job: Job,
    dry_run: bool,
) -> Iterator[Source]:
    """`encoded` with better rounding. Its blocks are in a work folder, which lasts while the context does.

    The folder outlives an interruption or a failure to write, so that the same call can resume.
    """
    if (calibration := policy.calibration) is None:
        yield encoded
        return
    if target.options.protection.encrypts:
        raise ValueError("calibration keeps weights on disk in the clear; calibrate first, and then encrypt")
    changed = (new.dtype for name, new in encoded.tensors.items() if new.dtype != mapped.tensors[name].dtype)
    if not any(DTYPES[dtype].calibrated for dtype in changed):
        raise ValueError("no tensor gets a type that calibration can round better, such as q4_k or iq3_s")
    if dry_run:
        yield label_calibration(encoded, target.naming, _UNKNOWN_HASH, calibration.tokens)
        return
    with needs_extra("torch", "calibration"):
        from apr.calibration.encoder import CalibratedEncoder
        from apr.calibration.work import torch_threads
        from apr.calibration.work_folder import WorkFolder

    with ExitStack() as stack:
        if isinstance(destination, str):
            path = os.path.abspath(destination) + _WORK_SUFFIX
        else:
            import tempfile

            path = stack.enter_context(tempfile.TemporaryDirectory(prefix="apr-"))
        stack.enter_context(torch_threads(job))
        encoder = CalibratedEncoder(original, mapped, encoded.tensors, *calibration, job)
        work, keep = WorkFolder(path, encoder.key()), True
        try:
            encoder.run(work, job.progress)
            tensors = {
                name: tensor._replace(data=encoder.finished.get(tensor.alias or name, tensor.data))
                for name, tensor in encoded.tensors.items()
            }
            text = encoder.sequences
            notes = _notes(
                text.tokens.size, encoder.resumed_layers, encoder.idle_matrices, encoder.unreached()
            )
            result = replace(encoded, tensors=tensors).noting(*notes)
            yield label_calibration(result, target.naming, text.sha256, text.tokens.size)
            keep = False
        except QuantizationError:  # Resuming would only meet it again.
            keep = False
            raise
        finally:
            work.close(keep=keep)


def _notes(tokens: int, resumed_layers: int, idle_matrices: int, unreached: list[str]) -> Iterator[str]:
    resumed = f"; an earlier run had finished {resumed_layers} of the layers" if resumed_layers else ""
    yield f"calibrated on {tokens:,} tokens{resumed}"
    if idle_matrices:
        yield f"no token reached {idle_matrices:,} of the matrices or experts, so they were rounded plainly"
    if unreached:
        yield f"rounded plainly, since calibration does not reach them: {some_of(unreached)}"
