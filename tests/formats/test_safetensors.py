import contextlib
import json

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import apr
from tests.support import assert_same, flipped, raw, small_model, weights

MODEL = {
    "bytes": np.arange(3, dtype=np.int8),
    "w": weights(4, 32),
    "half": weights(5, dtype="f2"),
    "0-d": np.array(1.5),
}


def by_name(tensors):
    return dict(sorted(tensors.items()))


def test_the_library_and_apr_read_each_other(tmp_path):
    theirs, ours = tmp_path / "theirs.safetensors", tmp_path / "ours.safetensors"
    safetensors.numpy.save_file(MODEL, theirs, metadata={"format": "pt", "apr": "not ours"})
    assert_same(by_name(apr.load_mmap(theirs)), by_name(MODEL))
    apr.convert(theirs, tmp_path / "m.apr", compression="zstd")
    apr.convert(tmp_path / "m.apr", ours)
    assert_same(by_name(safetensors.numpy.load_file(ours)), by_name(MODEL))
    assert apr.inspect(ours).metadata.custom == {"format": "pt", "apr": "not ours"}
    with safetensors.safe_open(ours, "np") as file:
        assert file.metadata()["format"] == "pt"


def test_export_dequantizes_copies_aliases_and_keeps_metadata(tmp_path, path):
    model, out = small_model(), tmp_path / "m.safetensors"
    apr.save(model, path, metadata={"ids": [1, 2]}, exact="dense", files={"config.json": b"{}"})
    report = apr.convert(path, out, dtype="float16")
    assert "config.json" in report.notes[0]
    loaded = safetensors.numpy.load_file(out)
    assert raw(loaded["blocks"]) == raw(np.asarray(model["blocks"]).astype("f2"))
    assert raw(loaded["head"]) == raw(loaded["embedding"]) == raw(model["head"].astype("f2"))
    assert raw(loaded["dense"]) == raw(model["dense"])
    info = apr.inspect(out)
    assert (info.metadata.custom, info.tensors[0].exact) == ({"ids": [1, 2]}, True)
    assert [tensor.name for tensor in info.tensors] == list(model)


@pytest.mark.parametrize(
    "options", [{"quantize": "q8_0"}, {"compression": "zstd"}, {"password": "p"}, {"layout": "v2"}]
)
def test_options_that_it_cannot_hold_are_errors(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        apr.save(MODEL, tmp_path / "m.safetensors", **options)


def test_cut_at_every_length_and_flipped_at_every_byte():
    data = safetensors.numpy.save(MODEL)
    for position in range(len(data)):
        with pytest.raises(apr.FormatError):
            apr.load_from_bytes(data[:position])
        for bits in (0x01, 0x80):
            with contextlib.suppress(apr.AprError):
                assert len(apr.load_from_bytes(flipped(data, position, bits))) == len(MODEL)


def file_of(header, size):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(size)


def entry(start, stop, shape=(1,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


@pytest.mark.parametrize(
    ("header", "size", "message"),
    [
        ({"a": entry(0, 4), "b": entry(0, 4)}, 4, "'b' lies at 0 to 4"),
        ({"a": entry(4, 8)}, 8, "should start at 0"),
        ({"a": entry(0, 4, [2])}, 4, "tensor 'a': F32 .2. takes 8 bytes"),
        ({"a": entry(0, 4, [-1, -1])}, 4, "negative"),
        ({"a": entry(0, 4)}, 5, "too long"),
        ({"a": {"dtype": "F32"}}, 0, "at tensor 'a'"),
    ],
)
def test_a_malformed_header_is_refused(header, size, message):
    with pytest.raises(apr.FormatError, match=message):
        apr.inspect_bytes(file_of(header, size))


def test_an_unaligned_tensor_is_copied_not_mapped(tmp_path):
    (tmp_path / "m.safetensors").write_bytes(
        file_of(
            {"b": entry(0, 1, dtype="U8"), "f": entry(1, 5), "g": entry(5, 6, dtype="U8"), "h": entry(6, 10)},
            10,
        )
    )
    assert all(array.flags.aligned for array in apr.load_mmap(tmp_path / "m.safetensors").values())


FIELDS = '"dtype":"F32","shape":[1],"data_offsets":[0,4]'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a":{@},"a":{@}}', "header lists 'a' twice"),
        ('{"a":1, "\\u0061" : {@}}', "header lists 'a' twice"),
        ('{"\\u0022":{@},"\\"":{@}}', "twice"),
        ('{"__metadata__":null,"a":{@},"__metadata__":{}}', "lists '__metadata__' twice"),
        ('{"a":{"dtype":"I32",@}}', "tensor 'a' lists 'dtype' twice"),
    ],
)
def test_a_key_listed_twice_is_refused(text, message):
    header = text.replace("@", FIELDS).encode()
    with pytest.raises(apr.FormatError, match=message):
        apr.inspect_bytes(len(header).to_bytes(8, "little") + header + bytes(4))


def test_quotes_in_names_and_unknown_fields_are_no_repeats():
    header = {"__metadata__": {'"a"': '"'}, 'a"': entry(0, 4), "a": entry(4, 8) | {"later": {"a": 1}}}
    assert list(apr.load_from_bytes(file_of(header, 8))) == ['a"', "a"]


def test_an_index_that_lists_a_name_twice_is_refused(tmp_path):
    """Or the shard that only its first entry names would be left out."""
    for shard in "12":
        safetensors.numpy.save_file({"w": weights(2)}, tmp_path / f"{shard}.safetensors")
    index = '{"weight_map": {"w": "1.safetensors", "w": "2.safetensors"}}'
    (tmp_path / "model.safetensors.index.json").write_text(index)
    with pytest.raises(apr.FormatError, match=r"index\.json lists 'w' twice"):
        apr.load(tmp_path)
