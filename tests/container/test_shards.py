import os
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

import apr
from tests.support import assert_same, posix_only, small_model, weights


def model_of(count, seed=0):
    return {f"t{index}": weights(8, 64, seed=seed + index) for index in range(count)}


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_shards_are_named_sized_and_read_through_the_head(path):
    model = model_of(7)
    model["tied"] = model["t0"]
    report = apr.save(model, path, shard_size="6kB", files={"config.json": b"{}"})
    shards = [f"model-0000{number}-of-00004.apr" for number in (1, 2, 3, 4)]
    assert sorted(os.listdir(path.parent)) == [*shards, "model.apr"]
    assert all(path.with_name(name).stat().st_size <= 6000 for name in shards)
    info = apr.verify(path)
    assert info.shards == tuple(shards)
    assert info.size == report.size == sum(map(len, files_in(path.parent).values()))
    for load in (apr.load, apr.load_mmap):
        loaded = load(path)
        assert loaded["tied"] is loaded["t0"]
        assert_same({name: loaded[name] for name in model}, model)
    apr.convert(path, path.with_name("whole.apr"))
    assert apr.verify(path.with_name("whole.apr")).shards == ()


@pytest.mark.usefixtures("quick_passwords")
def test_a_protected_model_is_sharded_and_replaced(path, keys):
    for model in (model_of(6), small_model()):
        for _ in range(2):
            options = {"sign": keys.signer, "password": "p", "compression": "zstd", "files": {"f": b"text"}}
            apr.save(model, path, shard_size=5000, **options)
            info = apr.verify(path, trust=keys.signer.public_key, password="p")
            assert sorted(os.listdir(path.parent)) == [*info.shards, "model.apr"]
            assert_same(apr.load(path, password="p"), model)
    assert apr.verify(path, trust=keys.signer.public_key).locked


def test_a_wrong_shard_is_named(path, tmp_path):
    (tmp_path / "old").mkdir()
    apr.save(model_of(2, seed=5), tmp_path / "old" / "model.apr", shard_size=1)
    apr.save(model_of(2), path, shard_size=1)
    first, second = (path.with_name(f"model-0000{number}-of-00002.apr") for number in (1, 2))
    with pytest.raises(apr.FormatError, match=r"shard 2 of 2; open .*model\.apr"):
        apr.load(second)
    for wrong in (first, tmp_path / "old" / second.name):
        shutil.copy(wrong, second)
        with pytest.raises(apr.ChecksumError, match=f"{second.name}.*swapped, stale"):
            apr.inspect(path)
    second.unlink()
    with pytest.raises(apr.FormatError, match=f"{second.name}' is missing"):
        apr.inspect(path)
    with pytest.raises(apr.UnsupportedError, match="by its path"):
        apr.load_from_bytes(path.read_bytes())


def test_a_shard_replaced_under_an_open_reader_is_noticed(path):
    apr.save(model_of(2), path, shard_size=1)
    with apr.open(path, check=False) as reader:
        os.utime(path.with_name("model-00002-of-00002.apr"), (0, 0))
        with pytest.raises(apr.FormatError, match="has changed since"):
            reader["t1"]


@posix_only
def test_more_shards_than_descriptors(path):
    import resource

    model, limits = model_of(150), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 30, limits[1]))
    try:
        apr.save(model, path, shard_size=1, sync=False)
        assert len(apr.verify(path).shards) == 150
        assert_same(apr.load(path), model)
        assert_same(apr.load_mmap(path), model)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_failed_write_leaves_the_earlier_model(path):
    apr.save(model_of(3), path, shard_size=1)
    before = files_in(path.parent)
    with pytest.raises(apr.QuantizationError):
        apr.save(model_of(2, 9) | {"bad": np.full((2, 32), np.nan)}, path, shard_size=1, quantize="q8_0")
    assert files_in(path.parent) == before


def test_replacing_a_model_spares_another_heads_shards(path):
    apr.save(model_of(3), path, shard_size=1)
    path.rename(path.with_name("older.apr"))
    apr.save(model_of(2), path, shard_size=1)
    assert_same(apr.load(path.with_name("older.apr")), model_of(3))


def test_replacing_a_model_spares_dated_copies_of_its_shards(path):
    apr.save(model_of(2), path, shard_size=1)
    shard = path.with_name("model-00001-of-00002.apr")
    copies = [shard.with_suffix(".apr.20260115"), shard.with_suffix(".20260115.apr")]
    for copy in copies:
        copy.write_bytes(shard.read_bytes())
    apr.save(model_of(2), path, shard_size=1)
    assert all(copy.exists() for copy in copies)


@pytest.mark.parametrize(
    "make_executor", [lambda: ThreadPoolExecutor(3), lambda: ProcessPoolExecutor(2, get_context("spawn"))]
)
def test_an_executor_writes_the_same_bytes(tmp_path, fixed_clock, make_executor):
    apr.save(model_of(9), tmp_path / "in.apr", compression="lz4")
    with make_executor() as executor:
        for name, chosen in (("here", None), ("there", executor)):
            (tmp_path / name).mkdir()
            apr.convert(
                tmp_path / "in.apr",
                tmp_path / name / "m.apr",
                quantize="q4_0",
                shard_size=2000,
                executor=chosen,
            )
    assert len(files_in(tmp_path / "here")) > 3
    assert files_in(tmp_path / "here") == files_in(tmp_path / "there")


def test_only_plans_cross_the_wire(tmp_path, keys):
    sent = []

    class Recording(ThreadPoolExecutor):
        def submit(self, function, *arguments):
            sent.append(pickle.dumps((function, arguments)))
            function, arguments = pickle.loads(sent[-1])
            return super().submit(function, *arguments)

    model = {"a": weights(512, 512), "b": weights(512, 512, seed=1)}
    apr.save(model, tmp_path / "in.safetensors")
    with Recording() as executor:
        options = {"shard_size": 1, "sign": keys.signer, "password": "hunter2", "quantize": "q8_0"}
        apr.convert(tmp_path / "in.safetensors", tmp_path / "m.apr", executor=executor, **options)
    assert len(sent) == 2
    assert all(len(plan) < 4000 and b"hunter2" not in plan and keys.signer._raw not in plan for plan in sent)
    assert_same(
        apr.load(tmp_path / "m.apr", password="hunter2"),
        {k: apr.quantize(v, "q8_0") for k, v in model.items()},
    )


def test_the_limit_on_shards(path):
    with pytest.raises(apr.LimitError, match="4,097 shards"):
        apr.save({str(index): np.zeros(1) + index for index in range(4097)}, path, shard_size=1)
    assert not os.listdir(path.parent)


@posix_only
def test_a_name_that_shards_cannot_take_is_refused_first(tmp_path):
    path = tmp_path / "12:30.apr"
    apr.save(model_of(2), path)
    with pytest.raises(ValueError, match="cannot name shards"):
        apr.convert(path, path, shard_size=1)
    assert_same(apr.load(path), model_of(2))


def test_writers_of_one_name_take_turns(path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: apr.save(model_of(3, seed), path, shard_size=1, sync=False), range(24)))
    assert sorted(os.listdir(path.parent)) == [*apr.verify(path).shards, "model.apr"]


def test_a_shard_is_no_model_under_any_name(tmp_path):
    apr.save(model_of(2), tmp_path / "w.bin", shard_size=1)
    with pytest.raises(apr.FormatError, match=r"open .*w\.bin"):
        apr.load(tmp_path / "w-00001-of-00002.bin")
    with pytest.raises(apr.FormatError, match="one shard of a model"):
        apr.load_from_bytes((tmp_path / "w-00001-of-00002.bin").read_bytes())


def test_a_single_file_clears_the_shards_that_it_replaces(path):
    apr.save(model_of(2), path, shard_size=1)
    apr.convert(path, path)
    assert os.listdir(path.parent) == ["model.apr"]


def test_the_command_guards_shards(run, keys):
    apr.save(model_of(2), "m.apr", shard_size=1)
    os.rename("m.apr", "v1.apr")
    assert (
        "m-00001-of-00002.apr exists" in run("convert", "v1.apr", "m.apr", "--shard-size", 1, code=2).stderr
    )
    with open("m-00002-of-00002.apr", "r+b") as shard:
        shard.seek(-99, os.SEEK_END)
        shard.write(b"damage")
    assert "damaged" in run("sign", "v1.apr", "--key", keys / "signer.key", code=1).stderr
