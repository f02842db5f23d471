"""Drawing tokens, and choosing the samples to keep."""

from contextlib import closing

import numpy as np
import pytest

from apr.formats.opening import open_source
from apr.tensors.job import Job
from apr.tensors.options import Access
from apr.tensors.team import Hardware
from apr.texts.prompts import seeds
from tests.decoders import byte_tokenizer, save_decoder

pytestmark = [pytest.mark.models, pytest.mark.usefixtures("torch")]


@pytest.fixture
def write(tmp_path):
    from apr.runner.model import ModelRunner
    from apr.texts.samples import Sampler

    save_decoder(tmp_path, max_position_embeddings=64)

    def samples(count, purpose="calibration"):
        with closing(open_source(tmp_path, Access())) as source:
            sampler = Sampler(ModelRunner(source, Job(1)), purpose, count, 64)
            return sampler.write(Hardware("cpu"), lambda _: None)

    return samples


def test_tokens_are_drawn_as_often_as_they_are_likely(torch):
    from apr.texts.writer import _draw

    probs = torch.tensor([0, 0.5, 1e-6, 0.2, 0.3, 0])
    draws = torch.cat([torch.arange(1000) / 1000, torch.tensor([1 - 2**-24])])
    tokens, log_probs = _draw(probs.log().repeat(len(draws), 1), draws)
    counts = tokens.bincount(minlength=6)
    assert counts[[0, 2, 5]].tolist() == [0, 0, 0]
    np.testing.assert_allclose(counts / 1000, probs, atol=0.003)
    np.testing.assert_allclose(log_probs.exp(), probs[tokens], rtol=1e-4)


def test_samples_are_seeded_and_continue_their_seeds(write):
    samples = write(12)
    assert samples == write(12) != write(12, "evaluation")
    assert [len(sample.tokens) for sample in samples] == [64] * 12
    assert len({tuple(sample.tokens[48:]) for sample in samples}) == 12
    assert not any(0 in sample.tokens for sample in samples)  # A document never ends.
    openings = tuple(text[:8] for text in seeds("calibration")["prose"]["openings"])
    prose = [byte_tokenizer().decode(each.tokens) for each in samples if each.kind == "prose"]
    assert [text.startswith(openings) for text in prose] == [True] * 3


def test_loops_and_noise_are_replaced(write, monkeypatch):
    from apr.texts import samples

    def spoiled(_, batch, length):
        """Each token is its row's number, plus a part that differs unless the row is a loop."""
        numbers = np.array(batch.numbers)
        varied = np.arange(length) * (numbers % 4 != 0)[:, None]
        return samples.Written(numbers[:, None] + varied, np.where(numbers % 4 == 1, 5.5, 2.0))

    monkeypatch.setattr(samples.Writer, "write", spoiled)
    kept = [sample.tokens[0] for sample in write(16)]
    assert len(set(kept)) == 16
    assert {number % 4 for number in kept} == {2, 3}
