"""Work grows in proportion to the number of tensors and of metadata keys, by count and not by time."""

import cProfile
import gc
import pstats

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import apr
from apr.metadata.values import with_sorted_keys

OUTPUTS = [
    ("m.apr", {}),
    ("m.apr", {"shard_size": "20kB"}),
    ("m.apr", {"layout": "apr1"}),
    ("m.apr", {"layout": "v2"}),
    ("m.gguf", {}),
    ("m.safetensors", {}),
    ("m/", {}),
]


def every_call(path, options, count):
    """Each step is a function, on a model of `count` tensors and as many keys."""
    model = {f"layers.{index}.weight": np.ones((1, 32), "f4") for index in range(count)}

    def write():
        with apr.Writer(path, sync=False, threads=1, **options) as writer:
            for name, array in model.items():
                writer.add_tensor(name, array)
                writer.set_metadata(name, 1)

    return [
        lambda: apr.save(model, path, metadata=dict.fromkeys(model, 1), sync=False, threads=1, **options),
        lambda: apr.inspect(path),
        lambda: apr.load(path, threads=1),
        lambda: apr.verify(path, threads=1),
        lambda: apr.convert(path, "q.apr", quantize="q8_0", sync=False, threads=1),
        write,
    ]


def calls_in(step):
    with cProfile.Profile() as profile:
        step()
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize(("name", "options"), OUTPUTS)
def test_function_calls_are_linear(run, name, options):
    for step in every_call(name, options, 1):  # imports
        step()
    small, large = ([calls_in(step) for step in every_call(name, options, count)] for count in (40, 160))
    assert max(many / few for few, many in zip(small, large, strict=True)) < 4.2


@pytest.fixture
def full_collections():
    """A list with an item for each full collection, by a collector that would run one at every chance."""
    places, thresholds = [], gc.get_threshold()

    def record(phase, info):
        if (phase, info["generation"]) == ("start", 2):
            places.append(phase)

    gc.freeze()  # Python waits until the heap has grown by a quarter, so make it look empty.
    gc.collect()
    gc.set_threshold(50, 2, 2)
    gc.callbacks.append(record)
    yield places
    gc.callbacks.remove(record)
    gc.set_threshold(*thresholds)
    gc.unfreeze()


def test_full_collections_wait_until_a_call_ends(run, full_collections):
    for step in every_call("m.apr", {}, 1000)[:-1]:
        gc.collect()
        full_collections.clear()
        step()
        assert len(full_collections) <= 1
    with pytest.raises(FileNotFoundError):
        apr.load("absent.apr")
    assert gc.get_threshold() == (50, 2, 2)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.recursive(st.none(), lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=3), inner)))
def test_keys_are_sorted_as_msgspec_sorts_them(value):
    value = {"\uffff": value, "\U00010000": [[{"b": 1, "a": 2}]], "a\0": 1, "a": 2}
    assert msgspec.msgpack.encode(with_sorted_keys(value)) == msgspec.msgpack.encode(value, order="sorted")
