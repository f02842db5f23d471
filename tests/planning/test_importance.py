import numpy as np
import pytest

import apr
from apr.mapping.roles import assign_roles
from apr.planning.importance import read_importance
from apr.tensors.data import in_memory
from apr.tensors.source import Source, Tensor
from tests.tiny import Gguf, decoder, write_folder, write_imatrix

UP = "blk.0.ffn_up.weight"


@pytest.fixture
def read(tmp_path):
    def run(entries, *names):
        tensors = dict.fromkeys(names, Tensor("F32", (3, 3), in_memory(bytes(36))))
        path = write_imatrix(tmp_path / "imatrix.gguf", entries)
        found = read_importance(str(path), assign_roles(Source(name="m", format="test", tensors=tensors)))
        return {name: np.frombuffer(weights, np.float32).tolist() for name, weights in found.items()}

    return run


def test_entries_go_by_the_sources_names_but_never_to_a_conv1d(read):
    names = [UP, "model.layers.0.mlp.up_proj.weight", "layers.0.mlp.up_proj.weight"]
    others = ["h.0.mlp.c_fc.weight", "transformer.h.0.mlp.c_fc.weight", "model.layers.1.mlp.up_proj.weight"]
    assert read({UP: ([2, 0, 6], [2.2])}, *names, *others) == {name: [1, 0, 3] for name in names}


def test_a_count_of_zero_weighs_all_alike(read):
    assert read({UP: ([0, 0, 0], [0])}, UP) == {UP: [1, 1, 1]}


def test_experts_are_pooled(read):
    assert read({UP: ([[1, 2, 3], [3, 6, 9]], [[1], [3]])}, UP) == {UP: [1, 2, 3]}


def test_a_wrong_length_is_ignored_only_for_the_embeddings(read):
    assert read({"token_embd.weight": ([1, 2], [1])}, "token_embd.weight") == {}
    with pytest.raises(apr.FormatError, match=r"imatrix\.gguf.*ffn_up.*2 columns.*\[3, 3\]"):
        read({UP: ([1, 2], [1])}, UP)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({UP: ([1, np.nan, 1], [1])}, "found nan"),
        ({UP: ([1, 1, 1], [np.inf])}, "found inf"),
        ({UP: ([1, -1, 1], [1])}, "found -1"),
        ({UP: ([1, 1, 1], [1, 1])}, "a row for each"),
        ({UP: ([1, 1, 1],)}, r"not 'blk\.0\.ffn_up\.weight\.counts'"),
        ({}, "no importance matrix"),
    ],
)
def test_malformed_matrices(read, entries, message):
    with pytest.raises(apr.FormatError, match=message):
        read(entries, UP)


def test_the_older_form_names_the_remedy(tmp_path):
    (tmp_path / "imatrix.dat").write_bytes(b"\x01\0\0\0" * 20)
    with pytest.raises(apr.FormatError, match="--in-file"):
        read_importance(str(tmp_path / "imatrix.dat"), Source(name="m", format="test"))


@pytest.mark.parametrize("recipe", ["q4_0", "q4_k_m"])
def test_a_conversion_lowers_the_weighted_error_in_any_format(tmp_path, recipe):
    config, weights = decoder(width=256)
    folder = write_folder(tmp_path / "model", config, weights)
    importance = np.random.default_rng(0).lognormal(0, 2, 256)
    imatrix = write_imatrix(tmp_path / "imatrix.gguf", {UP: (importance * 10, [10])})
    apr.convert(folder, tmp_path / "plain.gguf", quantize=recipe)
    apr.convert(folder, tmp_path / "weighted.gguf", quantize=recipe, imatrix=imatrix)
    apr.convert(folder, tmp_path / "weighted.apr", quantize=recipe, imatrix=imatrix)
    plain, weighted = Gguf(tmp_path / "plain.gguf"), Gguf(tmp_path / "weighted.gguf")

    name = "model.layers.0.mlp.up_proj.weight"
    errors = [(importance * (out.values(UP) - weights[name]) ** 2).sum() for out in (plain, weighted)]
    assert errors[1] < 0.8 * errors[0]
    np.testing.assert_array_equal(apr.load(tmp_path / "weighted.apr")[name].data, weighted.tensors[UP])
    keys = ("file", "dataset", "entries_count", "chunks_count")
    assert [weighted[f"quantize.imatrix.{key}"] for key in keys] == ["imatrix.gguf", "calibration.txt", 1, 3]
