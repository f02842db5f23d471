"""Holding torch to a job's threads while a model runs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from apr.tensors.job import Job


@contextmanager
def torch_threads(job: Job) -> Iterator[None]:
    """Limit torch to the job's threads, or to its own number if that is lower."""
    before = torch.get_num_threads()
    torch.set_num_threads(min(before, job.threads))
    try:
        yield
    finally:
        torch.set_num_threads(before)
