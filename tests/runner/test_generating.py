"""Running a model a token at a time, beside transformers on the whole sequence."""

from contextlib import closing

import pytest

from apr import _kernels
from apr.formats.opening import open_source
from apr.tensors.job import Job
from apr.tensors.options import Access
from tests.decoders import FAMILIES, save_decoder

pytestmark = pytest.mark.models


def stepped_logits(torch, folder, tokens, room, device="cpu", gpu_room=0):
    from apr.runner.generating import TokenGenerator
    from apr.runner.model import ModelRunner

    with closing(open_source(folder, Access())) as source:
        runner = ModelRunner(source, Job(1)).load(device)
        with TokenGenerator(runner, room, gpu_room) as generator:
            step = generator.start(tokens.shape[1])
            logits = torch.stack([step(column) for column in tokens.T], 1)
        assert all(each.is_meta for each in runner.model.get_submodule(runner._prefix).parameters())
        return logits.cpu()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_logits_are_those_of_transformers(torch, tmp_path, family):
    """The sequences are longer than the windows. Eight bits move the logits by a few percent."""
    wide = {"head_dim": 16} if family in ("llama", "gemma3_text") else {}  # These reach our own attention.
    model, tokens = save_decoder(tmp_path, family, **wide), torch.randint(258, (3, 20))
    expected = model(tokens, use_cache=False).logits
    errors = (stepped_logits(torch, tmp_path, tokens, 1 << 30) - expected).norm(dim=-1) / expected.norm(
        dim=-1
    )
    assert errors.median() < 0.12


@pytest.mark.parametrize(("family", "layers"), [("llama", 4), ("granitemoe", 4), ("gemma3_text", 2)])
def test_layers_with_no_window_attend_in_the_kernel(torch, tmp_path, family, layers, monkeypatch):
    save_decoder(tmp_path, family, head_dim=16)
    lengths, attend = [], _kernels.attend_last
    monkeypatch.setattr(_kernels, "attend_last", lambda *args: lengths.append(args[4]) or attend(*args))
    stepped_logits(torch, tmp_path, torch.randint(258, (2, 3)), 1 << 30)
    assert lengths == [1] * layers + [2] * layers + [3] * layers


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_matrices_that_do_not_fit_come_from_the_spill(torch, tmp_path, family, monkeypatch):
    from apr.runner.spill import Spill

    save_decoder(tmp_path, family)
    tokens, reads, read = torch.randint(258, (2, 6)), [], Spill._read
    monkeypatch.setattr(Spill, "_read", lambda *arguments: reads.append(arguments[4]) or read(*arguments))
    held = stepped_logits(torch, tmp_path, tokens, 1 << 30)
    assert torch.uint8 not in reads
    assert torch.equal(stepped_logits(torch, tmp_path, tokens, 10_000), held)
    assert torch.uint8 in reads
