import pytest


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    before = torch.get_num_threads()
    torch.set_num_threads(1)  # More would spin, and crawl on a busy machine.
    yield torch
    torch.set_num_threads(before)


@pytest.fixture
def transformers(torch):
    import transformers

    return transformers
