"""What the export of an encoder or a projector follows, reports and refuses."""

import gguf
import numpy as np
import pytest

import apr
from tests.mapping.tiny_encoders import pooling_files
from tests.tiny import decoder, random_weights, write_folder

TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "##b", "c"]
FILES = {"tokenizer.json": None, "tokenizer_config.json": None, "vocab.txt": "\n".join(TOKENS)}
MEAN = {"pooling_mode_mean_tokens": True}


def bert(head="Model", prefix="", width=32, **modules):
    config = {"architectures": [f"Bert{head}"], "model_type": "bert", "num_hidden_layers": 1}
    layer = dict.fromkeys(
        ["attention.output.dense", "intermediate.dense", "output.dense"]
        + [f"attention.self.{part}" for part in ("query", "key", "value")],
        (width, width),
    ) | dict.fromkeys(["attention.output.LayerNorm", "output.LayerNorm"], (width,))
    body = {f"encoder.layer.0.{name}": shape for name, shape in layer.items()}
    body |= {"embeddings.LayerNorm": (width,), "pooler.dense": (width, width)}
    shapes = {
        f"{prefix}embeddings.{kind}_embeddings.weight": (rows, width)
        for kind, rows in {"word": len(TOKENS), "position": 16, "token_type": 2}.items()
    }
    for name, shape in ({prefix + name: shape for name, shape in body.items()} | modules).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return config | {"num_attention_heads": 4}, random_weights(shapes)


@pytest.mark.parametrize(
    ("pooling", "number"),
    [
        (MEAN, 1),
        ({"pooling_mode_mean_tokens": False, "pooling_mode_cls_token": True}, 2),
        ({"pooling_mode": "lasttoken"}, 3),
        ({"pooling_mode": ["cls"]}, 2),
    ],
)
def test_pooling_in_the_old_form_and_the_new(export, pooling, number):
    assert export(*bert(), FILES | pooling_files(pooling, "Normalize"))["bert.pooling_type"] == number


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (pooling_files({"pooling_mode": "max"}), "pools by 'max'"),
        (pooling_files(MEAN | {"pooling_mode_cls_token": True}), "pools by .*mean.*cls"),
        (pooling_files(MEAN, "Dense"), "a 'Dense' module"),
        (pooling_files(None), "1_Pooling/config.json' is missing"),
        ({"modules.json": {}}, "modules.json is not as expected"),
    ],
)
def test_modules_that_llama_cpp_cannot_run(export, files, message):
    with pytest.raises(apr.AprError, match=message):
        export(*bert(), FILES | files)


def test_a_decoder_that_embeds_texts_keeps_its_pooling(export):
    files = pooling_files({"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}, "Normalize")
    assert export(*decoder("qwen3"), files)["qwen3.pooling_type"] == gguf.PoolingType.LAST


def test_what_sentence_transformers_does_to_a_text_is_reported(export):
    files = FILES | pooling_files(MEAN) | {"sentence_bert_config.json": {"do_lower_case": True}}
    files["config_sentence_transformers.json"] = {"prompts": {"q": "query: "}, "default_prompt_name": "q"}
    report = str(export(*bert(), files).report)
    assert "in lower case" in report
    assert "starts each text with 'query: '" in report


def test_heads_are_left_out_and_reported(export):
    config, weights = bert("ForPreTraining", "bert.", **{"cls.predictions.transform.dense": (32, 32)})
    out = export(config, weights | {"bert.embeddings.position_ids": np.arange(16)[None]}, FILES)
    assert not [name for name in out.types if name.startswith("cls")]
    for words in ("2 tensors of the masked-language-model", "2 tensors of the pooler", "--pooling"):
        assert words in str(out.report)


def test_a_classifier_keeps_its_pooler_and_its_labels_in_order(export):
    config, weights = bert("ForSequenceClassification", "bert.", classifier=(2, 32))
    out = export(config | {"id2label": {"1": "yes", "0": "no"}}, weights, FILES)
    assert (out["bert.classifier.output_labels"], out["bert.pooling_type"]) == (["no", "yes"], 4)
    np.testing.assert_array_equal(out.values("cls.weight"), weights["bert.pooler.dense.weight"])
    assert "scores for a pair of texts will be far" in str(out.report)
    assert export(config, weights, FILES)["bert.classifier.output_labels"] == ["LABEL_0", "LABEL_1"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden_act": "relu"}, "'hidden_act' to 'relu'"),
        ({"position_embedding_type": "relative_key"}, "'position_embedding_type'"),
        ({"is_decoder": True}, "'is_decoder'"),
        ({"num_attention_heads": 5}, "5 heads cannot share"),
        ({"id2label": {"0": "one"}}, "each of the classifier's 2 outputs"),
        ({"architectures": ["BertForTokenClassification"]}, "BertForTokenClassification"),
    ],
)
def test_settings_that_llama_cpp_would_not_follow(export, settings, message):
    config, weights = bert("ForSequenceClassification", "bert.", classifier=(2, 32))
    with pytest.raises(apr.AprError, match=message):
        export(config | settings, weights, FILES)


def test_an_encoder_gets_no_mix_of_types_outside_gguf(tmp_path):
    folder = write_folder(tmp_path / "model", *bert(width=256), FILES)
    report = apr.convert(folder, tmp_path / "out.apr", quantize="q4_k_m")
    assert {tensor.dtype for tensor in report.tensors if len(tensor.shape) == 2} == {"Q4_K"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "no vision part for --mmproj"),
        ({"model_type": "llava", "vision_config": {}}, "knows the vision projectors of qwen3_5"),
        ({"model_type": "gemma3", "vision_config": {}}, "none of its tensors"),
        ({"model_type": "qwen3_5", "vision_config": {"spatial_merge_size": 3}}, "'spatial_merge_size' to 3"),
    ],
)
def test_mmproj_needs_a_known_vision_part(export, settings, message):
    config, weights = decoder()
    with pytest.raises(apr.AprError, match=message):
        export(config | settings, weights, mmproj=True)


def test_mmproj_goes_from_a_folder_to_gguf(export, tmp_path):
    language_model = export(*decoder(), mmproj=False).path
    with pytest.raises(apr.UnsupportedError, match="no vision part"):
        apr.convert(language_model, tmp_path / "out.gguf", mmproj=True)
    for name in ("out.apr", "out.safetensors", "out/"):
        with pytest.raises(ValueError, match=r"must be a \.gguf file"):
            apr.convert(language_model.parent / "model", f"{tmp_path}/{name}", mmproj=True)
