import json
import pickle

import gguf
import numpy as np
import pytest

import apr
from tests.support import Anatomy, assert_same, forge, weights

Q8_0 = gguf.GGMLQuantizationType.Q8_0
KERNELS = {"square": weights(8, 32, 3, 3), "point": weights(6, 64, 1, 1), "line": weights(4, 256, 5)}
MODEL = KERNELS | {"stem": weights(4, 3, 7, 7), "dense": weights(4, 64), "bias": weights(4)}


def ggml_blocks(kernel):
    return gguf.quantize(kernel.reshape(len(kernel), -1), Q8_0)


def ggml_values(kernel):
    return gguf.dequantize(ggml_blocks(kernel), Q8_0).reshape(kernel.shape)


def types_in(path):
    return {tensor.name: tensor.dtype for tensor in apr.inspect(path).tensors}


@pytest.fixture
def flattened(path, small_chunks):
    apr.save(MODEL, path, quantize="q8_0", flatten=True)
    return path


def test_the_file_holds_the_matrix_under_the_kernels_shape(flattened):
    data = flattened.read_bytes()
    anatomy = Anatomy(data)
    for entry, (name, kernel) in zip(anatomy.table, KERNELS.items(), strict=False):
        assert (entry["dtype"], entry["shape"]) == ("Q8_0_FLAT", list(kernel.shape))
        assert b"".join(data[chunk] for chunk in anatomy.chunks_of[name]) == ggml_blocks(kernel).tobytes()
    assert anatomy.table[0]["chunk"] == 9 * 34  # whole rows
    assert types_in(flattened)["stem"] == "F32"


def test_every_reader_gives_its_own_shape(flattened):
    apr.verify(flattened)
    for name, kernel in KERNELS.items():
        expected = ggml_values(kernel)
        with apr.open(flattened) as reader:
            for found in (apr.load(flattened)[name], apr.load_mmap(flattened)[name], reader[name]):
                np.testing.assert_array_equal(apr.dequantize(found), expected, strict=True)
            for rows in (slice(1, 3), slice(None, None, -2), slice(0)):
                np.testing.assert_array_equal(reader.read_tensor(name, rows=rows), expected[rows])
                np.testing.assert_array_equal(
                    reader.read_tensor(name, rows=rows, dtype="f32"), expected[rows]
                )
        np.testing.assert_array_equal(apr.load(flattened, dtype="float32")[name], expected, strict=True)


def test_a_flattened_tensor_in_memory(flattened):
    blocks, expected = apr.load(flattened)["square"], ggml_values(KERNELS["square"])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(blocks))[[5, 0]], expected[[5, 0]])
    again = apr.quantize(blocks, "q4_0")
    assert (again.shape, again.data.tobytes()) == (
        expected.shape,
        gguf.quantize(expected.reshape(8, -1), gguf.GGMLQuantizationType.Q4_0).tobytes(),
    )
    for index in (0, (slice(2), 1), None):
        with pytest.raises(IndexError, match="flattened"):
            blocks[index]
    with pytest.raises(TypeError, match="flattened"):
        list(blocks)
    with pytest.raises(ValueError, match="multiple of 32"):
        apr.quantize(expected, "q8_0")


def test_the_command_a_writer_and_a_copy_agree(flattened, run, tmp_path):
    apr.save(MODEL, tmp_path / "floats.safetensors")
    run("convert", "floats.safetensors", "command.apr", "-q", "q8_0", "--flatten")
    with apr.Writer(tmp_path / "writer.apr", quantize="q8_0", flatten=True) as writer:
        for name, array in MODEL.items():
            writer.add_tensor(name, array)
    apr.save(apr.load(flattened), tmp_path / "saved.apr", compression="zstd", shard_size=4000)
    report = apr.convert(flattened, tmp_path / "again.apr", quantize="q8_0")
    assert [row.name for row in report.tensors if row.wanted] == ["stem"]
    for name in ("command", "writer", "saved", "again"):
        found = apr.load(tmp_path / f"{name}.apr")
        assert_same({name: found[name] for name in MODEL}, apr.load(flattened))
    assert "8x32x3x3" in run("inspect", "command.apr", "--tensors").output
    different = json.loads(run("diff", "floats.safetensors", "command.apr", "--json", code=1).output)
    errors = {row["name"]: row["largest_error"] for row in different["different"]}
    assert errors["square"] == pytest.approx(np.abs(ggml_values(MODEL["square"]) - MODEL["square"]).max())


@pytest.mark.parametrize(
    ("name", "layout"),
    [("m.gguf", None), ("m.safetensors", None), ("m/", None), ("m.apr", "v2"), ("m.apr", "apr1")],
)
def test_other_formats_get_floats(path, tmp_path, name, layout):
    apr.save(KERNELS, path, quantize="q8_0", flatten=True)
    report = apr.convert(path, f"{tmp_path}/{name}", layout=layout)
    assert any("flattened" in note for note in report.notes)
    found = apr.load(tmp_path / name)
    assert_same({name: found[name] for name in KERNELS}, {n: ggml_values(k) for n, k in KERNELS.items()})
    with pytest.raises(ValueError, match="flattened kernels"):
        apr.convert(KERNELS, f"{tmp_path}/{name}", layout=layout, quantize="q6_k", flatten=True)


def test_a_flattened_row_falls_back_like_any_other(path):
    report = apr.save(MODEL, path, quantize="q4_k", flatten=True)
    assert [*types_in(path).values()] == ["Q5_0", "Q5_0", "Q4_K", "F32", "Q5_0", "F32"]
    assert report.tensors[0].reason == "rows of 288 do not hold Q4_K's blocks of 256"
    with pytest.raises(ValueError, match="needs quantize"):
        apr.save(MODEL, path, flatten=True)


def test_stacked_experts_keep_their_rows(path):
    name = "model.layers.0.mlp.experts.down_proj"
    model = {"model.embed_tokens.weight": weights(8, 256), name: weights(2, 8, 32)}
    apr.save(model, path, quantize="q4_k", pure=True, flatten=True)
    assert types_in(path)[name] == "Q5_0"


def test_the_report_suggests_it_only_where_it_helps(path):
    def suggestions(model, path=path, **options):
        return [
            note for note in apr.save(model, path, quantize="q8_0", **options).notes if "--flatten" in note
        ]

    [note] = suggestions(MODEL)
    assert "3 more of the tensors" in note
    assert "22.9 kB" in note  # 7,808 weights, at 34 bytes for 32 and not 128
    with apr.Writer(path, quantize="q8_0") as writer:
        writer.add_tensor("square", MODEL["square"])
    assert "--flatten" in str(writer.close())
    assert not suggestions(MODEL, flatten=True)
    assert not suggestions(MODEL, path.with_suffix(".gguf"))
    assert not suggestions({"stem": MODEL["stem"]})
    assert not suggestions(MODEL | {"large": weights(1024, 512)})


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        ("Q8_0", [1, 32, 3]),
        ("Q8_0_FLAT", [32, 3]),
        ("Q8_0_FLAT", [32, 1, 3]),
        ("Q8_0_FLAT", [1, 3, 32]),
        ("Q8_0_FLAT", [2, 32, 3]),
    ],
)
def test_a_shape_that_contradicts_the_type_is_refused(dtype, shape):
    entry = {"name": "w", "dtype": dtype, "shape": shape, "size": 102, "chunk": 102}
    with pytest.raises(apr.FormatError, match=str(shape).replace("[", r"\[")):
        apr.inspect_bytes(forge([entry], [(0, bytes(102))]))


def test_chunks_may_split_blocks_as_an_older_copy_leaves_them():
    kernel = MODEL["point"]
    blocks = ggml_blocks(kernel).tobytes()
    entry = {"name": "w", "dtype": "Q8_0_FLAT", "shape": kernel.shape, "size": len(blocks), "chunk": 300}
    data = forge([entry], [(0, blocks[:300]), (0, blocks[300:])])
    np.testing.assert_array_equal(apr.load_from_bytes(data, dtype="float32")["w"], ggml_values(kernel))
