"""Calibrating embedding models and rerankers. tests/mapping/test_bert.py does so for each family."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import apr
from apr.tensors.data import in_memory
from tests import llamacpp
from tests.hub import MINILM, model_folder
from tests.mapping.tiny_encoders import ENCODERS, save_tiny_encoder
from tests.runner.test_model import open_runner

pytestmark = [pytest.mark.models, pytest.mark.usefixtures("torch")]

QUICK = {"threads": 1, "sync": False}
UNSEEN = {"text": [llamacpp.PROSE[200_000:240_000]], "tokens": 4096, "threads": 1}


def test_a_published_model_loses_far_less(tmp_path):
    folder, files = model_folder(MINILM), [tmp_path / "plain.apr", tmp_path / "calibrated.apr"]
    apr.convert(folder, files[0], quantize="q4_k_m", **QUICK)
    report = apr.convert(folder, files[1], quantize="q4_k_m", calibration=True, effort="low", **QUICK)
    assert "4,096 of the tokens are from the text that ships with apr" in report.notes
    plain, calibrated = (1 - each.cosine for each in apr.evaluate(folder, files, **UNSEEN))
    assert calibrated < 0.6 * plain


@pytest.mark.parametrize("family", ["bert-mean", "xlm-roberta-reranker"])
def test_a_target_size_spares_the_matrix_that_does_not_matter(tmp_path, path, family):
    folder = save_tiny_encoder(tmp_path / "model", ENCODERS[family])
    weights = load_file(folder / "model.safetensors")
    idle, busy = (
        next(name for name in weights if f"layer.{at}.intermediate.dense.weight" in name) for at in (0, 1)
    )
    weights[idle.replace("intermediate", "output")] *= 1e-3
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    size = apr.convert(folder, path, quantize="q5_1", **QUICK).size
    apr.convert(folder, path, target_size=size, calibration=[llamacpp.PROSE[:40_000]], effort="low", **QUICK)
    sizes = {each.name: each.nbytes for each in apr.inspect(path).tensors}
    assert sizes[idle] < sizes[busy]


def test_a_files_stream_starts_from_its_own_table_of_positions(torch, transformers, tmp_path):
    folder = save_tiny_encoder(tmp_path / "model", ENCODERS["bert-mean"])
    runner, tokens = open_runner(folder), np.arange(32)[None]
    [(name, table)] = [pair for pair in runner.source.tensors.items() if "position_embeddings" in pair[0]]
    zeroed = runner.start_with({name: table._replace(data=in_memory(bytes(table.data.size)))}, tokens)

    embeddings = transformers.AutoModel.from_pretrained(folder).requires_grad_(False).embeddings
    (own,) = runner.start(tokens).batches
    torch.testing.assert_close(own.hidden(), embeddings(own.tokens))
    embeddings.position_embeddings.weight.zero_()
    torch.testing.assert_close(zeroed.batches[0].hidden(), embeddings(own.tokens))


def test_pooled_inputs_give_each_passages_whole_gradient(torch):
    from apr.calibration.pooled import pooled_inputs

    x, gradient, error = torch.randn(15, 8), torch.randn(15, 1), torch.randn(1, 8)
    changes = ((x @ error.T) * gradient).view(3, 5).sum(1)
    found = (pooled_inputs(x, gradient, 3) @ error.T).square().sum()
    torch.testing.assert_close(found, changes.square().sum())


@pytest.mark.parametrize("family", ["bert-mean", "modern-bert", "nomic-bert"])
def test_the_matrices_that_write_to_the_residual_stream_are_found(tmp_path, family):
    from apr.calibration.trace import Trace

    runner = open_runner(save_tiny_encoder(tmp_path / "model", ENCODERS[family]))
    (probe,) = runner.start(np.arange(32)[None]).batches
    for index in range(2):  # ModernBERT's first layer lacks a norm.
        with runner.layer(index) as layer:
            trace = Trace(layer, probe, None)
        probe = trace.probe
    assert [(matrix.inputs, matrix.outputs) for matrix in trace.additions] == [(64, 64), (96, 64)]
    assert [each.factor for each in trace.additions.values()] == pytest.approx([1, 1], rel=1e-3)


def test_an_importance_matrix_has_what_transformers_multiplies(torch, transformers, tmp_path, run):
    folder = save_tiny_encoder(tmp_path / "model", ENCODERS["bert-mean"])
    output = run("imatrix", "model", "own.gguf", "--calibration-tokens", 512, "--threads", 1).output
    assert "12 tensors, measured on 512 tokens\n" in output
    assert "512 of the tokens are from the text that ships with apr" in output
    apr.imatrix(
        folder,
        [text := llamacpp.PROSE[:9000]],
        "given.gguf",
        from_start=True,
        calibration_tokens=512,
        threads=1,
    )

    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(folder),
        transformers.AutoModel.from_pretrained(folder),
    )
    ids = tokenizer.encode(text)
    rows = [[ids[0], *ids[at : at + 62], ids[-1]] for at in range(0, 512, 64)]
    seen = []
    model.encoder.layer[1].output.dense.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    with torch.no_grad():
        model(torch.tensor(rows))
    found = apr.load("given.gguf")["blk.1.ffn_down.weight.in_sum2"].ravel()
    np.testing.assert_allclose(found, seen[0].square().sum((0, 1)), rtol=0.01)
    assert apr.convert(folder, "m.gguf", quantize="iq4_nl", imatrix="own.gguf", **QUICK).size


def test_a_dry_run_and_a_narrow_text(tmp_path, run):
    folder = save_tiny_encoder(tmp_path / "model", ENCODERS["xlm-roberta-reranker"])
    flags = "--target-size", "400kB", "--calibrate", "--dry-run", "--json", "--threads", 1
    assert all(json.loads(run("convert", "model", "m.gguf", *flags).stdout)["estimate"].values())
    assert not (tmp_path / "m.gguf").exists()
    notes = apr.convert(folder, "m.gguf", quantize="q4_0", calibration=["a b " * 900], **QUICK).notes
    assert any(note.endswith("so more was added") for note in notes)


def test_on_a_stand_in_for_a_gpu(tmp_path, path):
    from tests.mock_gpu import mock_gpu

    for family in ("gemma-embedding", "bert-classifier"):
        folder = save_tiny_encoder(tmp_path / family, ENCODERS[family])
        with mock_gpu():
            apr.convert(folder, path, target_size="9bpw", calibration=True, calibration_tokens=512, **QUICK)
            (there,) = apr.evaluate(folder, path, tokens=512, threads=1)
        (here,) = apr.evaluate(folder, path, tokens=512, threads=1)
        assert (there.cosine or there.rank_agreement) == pytest.approx(
            here.cosine or here.rank_agreement, abs=0.02
        )


def test_one_token_that_drifts_far_does_not_decide_the_correction(torch):
    """Without the cap, all-mpnet-base-v2 can come out worse than with plain rounding."""
    from apr.calibration.paired import _with_capped_drift

    found, drift = torch.randn(5, 2), torch.tensor([[0.0, 0], [0, 1], [1, 0], [0, -1], [30, 40]])
    expected = found + torch.cat([drift[:4], torch.tensor([[1.2, 1.6]])])
    torch.testing.assert_close(_with_capped_drift(found + drift, found), expected)
    torch.testing.assert_close(_with_capped_drift(found, found), found)
