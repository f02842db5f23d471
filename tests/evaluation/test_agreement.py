"""Measuring embedding models and rerankers, beside sentence-transformers, SciPy and llama.cpp."""

import json
import shutil

import numpy as np
import pytest

import apr
from tests import llamacpp
from tests.decoders import save_decoder
from tests.hub import MINILM, MINILM_RERANKER, model_folder
from tests.mapping.tiny_encoders import ENCODERS, pooling_files, save_tiny_encoder
from tests.tokenizers.generated import edit
from tests.torch.test_sentences import save_model

pytestmark = [pytest.mark.models, pytest.mark.usefixtures("torch")]

_WORDS = [word for word in llamacpp.PROSE.split() if word.isalpha() and word.isascii()]
TEXTS = list(dict.fromkeys(" ".join(_WORDS[40 * at :][: 4 + at % 9]) for at in range(48)))
OPTIONS = {"text": TEXTS, "threads": 1}


@pytest.fixture
def library():
    import sentence_transformers

    return sentence_transformers


def decoded(folder, path, tmp_path):
    """Return a copy of the folder with the weights of a quantized file, for the library to run."""
    shutil.copytree(folder, copy := tmp_path / "decoded")
    apr.convert(path, copy / "model.safetensors", dtype="f32", sync=False)
    return copy


def expected_figures(ours, theirs):
    from scipy.spatial.distance import cdist

    nearest = [cdist(each, each, "cosine").argsort(1)[:, 1:11] for each in (ours, theirs)]
    cosines = 1 - cdist(ours, theirs, "cosine").diagonal()
    same = np.mean([len(set(one) & set(other)) / 10 for one, other in zip(*nearest, strict=True)])
    return [1 - cosines.mean(), 1 - cosines.min(), same]


def figures(result):
    return [1 - result.cosine, 1 - result.cosine_lowest, result.same_neighbours]


def test_a_published_model_in_both_runtimes(library, tmp_path, path):
    folder, exact, small = model_folder(MINILM), tmp_path / "f32.gguf", tmp_path / "q4.gguf"
    for each, recipe in ((path, "q4_0"), (exact, "f32"), (small, "q4_0")):
        apr.convert(folder, each, quantize=recipe, sync=False)
    steps = []
    same, ours, theirs = apr.evaluate(
        folder, [folder, path, small], **OPTIONS, progress=lambda *step: steps.append(step)
    )
    assert (same.cosine, same.same_neighbours, steps[-1][0]) == (1, 1, steps[-1][1])
    assert (ours.kl, ours.same_top, ours.perplexity, ours.quality, ours.rank_agreement) == (None,) * 5

    original = library.SentenceTransformer(str(folder))
    expected, inputs = original.encode(TEXTS), original.tokenizer(TEXTS).input_ids
    found = library.SentenceTransformer(str(decoded(folder, path, tmp_path))).encode(TEXTS)
    assert figures(ours) == pytest.approx(expected_figures(expected, found), rel=0.01)
    assert ours.tokens == sum(map(len, inputs))
    loss, *_ = expected_figures(expected, llamacpp.pooled(small, inputs))
    (beside_gguf,) = apr.evaluate(exact, small, **OPTIONS)
    for result in (theirs, beside_gguf):
        assert result.runtime == "llama.cpp"
        assert 1 - result.cosine == pytest.approx(loss, rel=0.03)


@pytest.mark.parametrize(
    ("kind", "pooling", "settings"),
    [
        ("MPNetModel", "mean", {}),
        ("DistilBertModel", ("cls", "max"), {"hidden_dim": 32}),
        ("DebertaV2Model", "mean_sqrt_len_tokens", {"relative_attention": True, "pos_att_type": ["c2p"]}),
        ("Qwen3Model", "lasttoken", {"num_key_value_heads": 2, "head_dim": 16}),
    ],
)
def test_the_modules_of_sentence_transformers(transformers, library, tmp_path, path, kind, pooling, settings):
    from sentence_transformers.sentence_transformer import modules

    plain = save_model(
        transformers, tmp_path / "plain", kind, intermediate_size=32, initializer_range=0.2, **settings
    )
    pool = modules.Pooling(32, pooling)
    steps = [modules.Transformer(str(plain)), pool, modules.Dense(pool.get_embedding_dimension(), 24)]
    model = library.SentenceTransformer(modules=steps, truncate_dim=16, local_files_only=True)
    model.save(str(folder := tmp_path / "model"), create_model_card=False)
    apr.convert(folder, path, quantize="q4_0", sync=False)
    found = library.SentenceTransformer(str(decoded(folder, path, tmp_path))).encode(TEXTS)
    (plainly,) = apr.evaluate(folder, path, **OPTIONS)
    assert figures(plainly) == pytest.approx(expected_figures(model.encode(TEXTS), found), rel=0.02)
    apr.convert(
        folder, path, target_size=plainly.size + 500, calibration=True, calibration_tokens=512, sync=False
    )


def test_a_published_reranker_gets_its_token_types(library, tmp_path, path):
    from scipy.stats import kendalltau

    folder, texts = model_folder(MINILM_RERANKER), [" ".join(text.split()[:4]) for text in TEXTS[:20]]
    apr.convert(folder, path, quantize="q4_0", sync=False)
    same, found = apr.evaluate(folder, [folder, path], text=texts, threads=1)
    pairs = [(query, text) for at, query in enumerate(texts[:-7]) for text in texts[at : at + 8]]
    scores = [
        library.CrossEncoder(str(each)).predict(pairs).reshape(-1, 8)
        for each in (folder, decoded(folder, path, tmp_path))
    ]
    tau = np.mean([kendalltau(*rows).statistic for rows in zip(*scores, strict=True)])
    assert (same.rank_agreement, same.cosine, same.kl) == (1, None, None)
    assert 1 > found.rank_agreement == pytest.approx((1 + tau) / 2, abs=0.004)
    with pytest.raises(apr.FormatError, match="fewer than the 8 passages"):
        apr.evaluate(folder, path, text=texts[:7], threads=1)


@pytest.fixture
def model(tmp_path, run):
    save_tiny_encoder(tmp_path / "model", ENCODERS["bert-mean"])
    run("convert", "model", "q4.gguf", "-q", "q4_0")
    return tmp_path / "model"


def test_the_command(model, run, tmp_path):
    output = run("eval", "model", "q4.gguf", "--plot", "loss.svg", "--threads", 1).output
    assert all(words in output for words in ("Cosine", "Same neighbours", "ship with apr"))
    assert "1 - cosine" in (tmp_path / "loss.svg").read_text()
    (tmp_path / "lines.txt").write_text("\r\n".join(TEXTS), "utf-8-sig")
    (found,) = json.loads(
        run("eval", "model", "q4.gguf", "--text", "lines.txt", "--json", "--threads", 1).stdout
    )["models"]
    assert (found["kl"], found["cosine"]) == (None, apr.evaluate(model, "q4.gguf", **OPTIONS)[0].cosine)


@pytest.mark.parametrize(
    "command", ["eval model q4.gguf", "release model out -q q4_0", "release model out -q q4_0 --format apr"]
)
def test_a_limit_on_the_kl_divergence_is_refused_before_any_work(model, run, monkeypatch, command):
    monkeypatch.delattr("apr.evaluation.evaluate.compare_vectors")
    assert "no KL divergence" in run(*command.split(), "--max-kl", 1, "--threads", 1, code=2).stderr
    assert not (model.parent / "out").exists()


def test_a_long_paragraph_is_cut_to_the_positions_that_the_model_has(tmp_path):
    model = save_tiny_encoder(tmp_path / "model", ENCODERS["roberta"])
    (found,) = apr.evaluate(model, model, text=[" ".join(_WORDS[:900])], tokens=300, threads=1)
    assert found.tokens == 2 * 128


def test_what_cannot_be_compared(model, tmp_path):
    with pytest.raises(apr.UnsupportedError, match=r"runs only in llama\.cpp"):
        apr.evaluate(model, "q4.gguf", runtime="torch", threads=1)
    save_decoder(decoder := tmp_path / "decoder")
    for pair in ((model, decoder), (decoder, "q4.gguf")):
        with pytest.raises(apr.ModelTypeError, match=r"it is an? (language|embedding) model, and"):
            apr.evaluate(*pair, text=[llamacpp.PROSE], tokens=512, threads=1)
    with pytest.raises(apr.ModelTypeError, match="other token ids"):
        apr.evaluate(save_tiny_encoder(tmp_path / "other", ENCODERS["roberta"]), "q4.gguf", threads=1)
    edit(model / "1_Pooling" / "config.json", pooling_mode="weightedmean")
    with pytest.raises(apr.UnsupportedError, match="its pooling is 'weightedmean'"):
        apr.evaluate(model, model, threads=1)
    (model / "modules.json").write_text(json.dumps(pooling_files({}, "LSTM")["modules.json"]))
    with pytest.raises(apr.UnsupportedError, match=r"'LSTM' module, which apr cannot run in that place$"):
        apr.evaluate(model, model, threads=1)
