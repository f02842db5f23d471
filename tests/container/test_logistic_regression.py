"""The three forms of aprender's LogisticRegression. The payloads follow its struct and enum definitions."""

import struct
from dataclasses import dataclass

import numpy as np
import pytest

import apr
from apr.aprender import LogisticRegression, u32

OLDEST = struct.pack("<BQ4fQf", 1, 2, 1.5, -2, 0.5, 0.25, 100, 0.125)
FIELDS = (np.array([1.5, -2], "f4"), 0.5, 0.25, 100, 0.125)


def load(payload, into=LogisticRegression):
    data = apr.save_to_bytes(payload, model_type=apr.ModelType.LOGISTIC_REGRESSION)
    return apr.load_from_bytes(data, into=into)


def payload_of(model):
    return apr.load_from_bytes(apr.save_to_bytes(model))


def added(model):
    return model.class_weight, model.l2_penalty, model.fit_mode


@pytest.mark.parametrize(
    ("tail", "values"),
    [
        (b"", (None, None, None)),
        (struct.pack("<IfI", 0, 0, 0), ("uniform", 0, "batch")),
        (struct.pack("<IfI", 1, 0.5, 1), ("balanced", 0.5, "stochastic")),
        (struct.pack("<IQ3fIQ", 2, 2, 1, 3, 0.5, 2, 32), ([1, 3], 0.5, 32)),
    ],
)
def test_each_form_is_read_and_written_back(tail, values):
    model = load(OLDEST + tail)
    assert added(model) == values
    assert model.predict([[1, 0], [0, 1]]).tolist() == [1, 0]
    assert payload_of(model) == OLDEST + tail


def test_the_form_without_fit_mode():
    assert added(load(OLDEST + struct.pack("<If", 1, 0.5))) == ("balanced", 0.5, None)


def test_one_added_field_saves_all_three():
    model = LogisticRegression(*FIELDS, l2_penalty=0.5)
    assert payload_of(model) == OLDEST + struct.pack("<IfI", 0, 0.5, 0)
    assert load(payload_of(model)) == model != LogisticRegression(*FIELDS)


@dataclass
class Ensemble:
    members: list[LogisticRegression]
    votes: u32


@pytest.mark.parametrize(
    ("second", "tails"),
    [({}, (b"", b"")), ({"fit_mode": "stochastic"}, (bytes(12), struct.pack("<IfI", 0, 0, 1)))],
)
def test_models_inside_another_struct_share_one_form(second, tails):
    ensemble = Ensemble([LogisticRegression(*FIELDS), LogisticRegression(*FIELDS, **second)], 1)
    payload = struct.pack("<Q", 2) + b"".join(OLDEST + tail for tail in tails) + struct.pack("<I", 1)
    assert payload_of(ensemble) == payload
    assert load(payload, Ensemble) == ensemble


@pytest.mark.parametrize("tail", [bytes(4), bytes(13), struct.pack("<IfI", 3, 0, 0)])
def test_any_other_ending_is_refused(tail):
    with pytest.raises(apr.FormatError, match="LogisticRegression"):
        load(OLDEST + tail)


def test_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match="fit_mode: its names are 'batch' and 'stochastic', not 'sgd'"):
        payload_of(LogisticRegression(fit_mode="sgd"))
