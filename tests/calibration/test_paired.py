"""The trace of a layer, the residual stream that a family states, and the drift between two streams."""

import numpy as np
import pytest

from apr.formats.opening import open_source
from apr.mapping.roles import assign_roles
from apr.planning.effort import Calibration
from apr.tensors.job import Job
from apr.tensors.options import Access
from apr.tensors.team import Hardware
from tests.calibration.test_encoder import edit_weights
from tests.decoders import TEXT, save_decoder
from tests.mapping.tiny_models import TINY, save_tiny_model
from tests.runner.test_model import TOKENS

pytestmark = [pytest.mark.models, pytest.mark.usefixtures("torch")]


def open_model(folder, tokens=512):
    from apr.calibration.model import CalibrationModel

    source = open_source(folder, Access())
    return CalibrationModel(
        source, assign_roles(source), Calibration([[TEXT]], False, tokens), Job(1), Hardware()
    ).load()


def writers(model, residual_stream):
    """Return the factor of each dense matrix that adds directly to the residual stream, by name and place."""
    from apr.calibration.trace import Addition, Trace

    probe, found = model.runner.start(TOKENS).batches[0], {}
    for index in range(model.runner.depth):
        with model.runner.layer(index) as layer:
            trace = Trace(layer, probe, residual_stream)
            for matrix, addition in trace.additions.items():
                if isinstance(addition, Addition) and matrix.expert is None:
                    found[matrix.name, addition.i] = addition.factor
            probe = trace.probe
    return found


@pytest.mark.parametrize("family", [name for name in TINY if name != "gemma3-published"])  # It is large.
def test_a_family_states_the_residual_stream_that_the_trace_finds(tmp_path, family):
    model = open_model(save_tiny_model(tmp_path, TINY[family]))
    stated = writers(model, model.residual_stream)
    assert stated == pytest.approx(writers(model, None), rel=1e-4)
    assert bool(stated) == bool(model.residual_stream.writers)
    with model.runner.layer(0) as layer:  # Otherwise the trace would have stood in for the family.
        assert all(hasattr(layer.module, norm) for norm in model.residual_stream.writers.values())


def test_a_model_with_no_family_is_traced(tmp_path):
    save_decoder(tmp_path, "bloom", num_hidden_layers=1)
    model = open_model(tmp_path)
    assert model.residual_stream is None
    names = (
        ("transformer.h.0.self_attention.dense.weight", 0),
        ("transformer.h.0.mlp.dense_4h_to_h.weight", 1),
    )
    assert writers(model, None) == pytest.approx(dict.fromkeys(names, 1), rel=1e-4)


def test_a_family_knows_a_writer_that_is_too_faint_for_the_trace(tmp_path):
    save_decoder(tmp_path, num_hidden_layers=1)
    name = "model.layers.0.self_attn.o_proj.weight"
    edit_weights(tmp_path, name, lambda values: np.multiply(values, 1e-8, values))
    model = open_model(tmp_path)
    assert (name, 0) not in writers(model, None)
    assert writers(model, model.residual_stream)[name, 0] == 1


def test_each_group_gets_the_inputs_and_the_drift_that_transformers_shows(torch, tmp_path):
    """Each group is changed in its turn, as rounding changes it, both here and in the whole model."""
    from apr.calibration.original import OriginalPass
    from apr.calibration.paired import QuantizedPass
    from apr.calibration.trace import Trace
    from apr.runner.products import Precision

    whole = save_decoder(tmp_path, "granite", num_hidden_layers=1, residual_multiplier=0.5)
    module, seen = whole.model.layers[0], {}
    for name, each in module.named_modules():
        each.register_forward_pre_hook(lambda _, x, name=name: seen.update({name: x[0]} if x else {}))
    module.register_forward_hook(lambda _, __, output: seen.update(output=output))

    def activations():
        whole(torch.from_numpy(TOKENS))
        return {name: x.flatten(0, 1) for name, x in seen.items()}

    model, before, groups = open_model(tmp_path), activations(), []
    stream = model.runner.start(TOKENS)
    with model.runner.layer(0) as layer:
        layer.precision = Precision.FINE
        original = OriginalPass(
            Trace(layer, stream.batches[0], model.residual_stream), stream, layer.matrices, []
        )
        original.run()
        quantized = QuantizedPass(original, stream)
        for [group] in original.trace.stages:
            [sample] = quantized.samples(group[0])
            groups.append([matrix.name.split(".")[-2] for matrix in group])
            now, name = activations(), group[0].name.removeprefix("model.layers.0.").removesuffix(".weight")
            after = {"self_attn.o_proj": "post_attention_layernorm", "mlp.down_proj": "output"}.get(name)
            drift = (before[after] - now[after]) / 0.5 if after else before[name] - now[name]
            found = sample.target - (sample.inputs @ group[0].weight.T if after else sample.inputs)
            torch.testing.assert_close(sample.inputs, now[name], atol=1e-4, rtol=0)
            rounding = 0 if after else before[name].abs() / 256  # The original inputs wait as bfloat16.
            assert ((found - drift).abs() <= rounding + 1e-4).all()
            assert (group[0] in original.trace.by_outputs) == bool(after)
            for matrix in group:
                matrix.weight += 0.02 * torch.randn_like(matrix.weight)
                whole.get_parameter(matrix.name).copy_(matrix.weight)
        hidden = quantized.finish().batches[0].hidden().flatten(0, 1)
    torch.testing.assert_close(hidden, activations()["output"], atol=1e-4, rtol=0)
    assert groups == [["q_proj", "k_proj", "v_proj"], ["o_proj"], ["gate_proj", "up_proj"], ["down_proj"]]


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("olmo2", ["o_proj", "down_proj"]),
        ("gemma2", ["o_proj", "down_proj"]),
        ("gemma4", ["o_proj", "down_proj"]),
        ("gemma4-all", []),  # Its feed-forward network's output passes two norms.
    ],
)
def test_a_writer_is_found_through_the_norm_that_follows_it(torch, tmp_path, family, expected):
    from apr.calibration.trace import Trace

    model = open_model(save_tiny_model(tmp_path, TINY[family]))
    with model.runner.layer(0) as layer:
        trace = Trace(layer, model.runner.start(TOKENS).batches[0], model.residual_stream)
        assert [matrix.name.split(".")[-2] for matrix in trace.additions] == expected
        norms = layer.module.post_attention_layernorm, layer.module.post_feedforward_layernorm
        for (_, gains), norm in zip(trace.additions.values(), norms, strict=False):
            torch.testing.assert_close(gains, norm(torch.ones_like(gains)), rtol=0.01, atol=1e-4)


@pytest.mark.parametrize("family", ["olmo2", "gemma2"])
def test_a_target_cancels_the_drift_through_the_norm_that_follows_it(torch, tmp_path, family):
    """In transformers, attention's target stands in for its output, and must bring the stream back."""
    from apr.calibration.original import OriginalPass
    from apr.calibration.paired import QuantizedPass
    from apr.calibration.trace import Trace

    whole = save_decoder(tmp_path, family, num_hidden_layers=4)
    norm, seen = whole.model.layers[0].post_attention_layernorm, []
    norm.register_forward_hook(lambda _, __, output: seen.append(output.flatten(0, 1)))
    whole(torch.from_numpy(TOKENS))
    model = open_model(tmp_path)
    stream = model.runner.start(TOKENS)
    (batch,) = stream.batches
    drift = 0.1 * seen[0].std() * torch.randn_like(batch.hidden())
    with model.runner.layer(0) as layer:
        drifted = batch.with_state(batch.state() | {0: batch.hidden() + drift}, layer.spill)
        original = OriginalPass(Trace(layer, batch, model.residual_stream), stream, layer.matrices, [])
        original.run()
        quantized = QuantizedPass(original, stream._replace(batches=[drifted]))
        [sample] = quantized.samples(next(iter(original.trace.additions)))
    expected = seen[0]
    left = drift.flatten(0, 1) + norm(sample.target) - expected
    assert left.norm() < 0.3 * drift.norm()


@pytest.mark.parametrize("family", ["granitemoe", "mixtral"])
def test_the_experts_targets_cancel_the_drift_and_count_by_their_routing_weights(torch, tmp_path, family):
    """The targets are mixed with the weights of transformers' router, and must give its layer's output."""
    from apr.calibration.original import OriginalPass
    from apr.calibration.paired import QuantizedPass
    from apr.calibration.trace import Trace
    from apr.runner.products import Precision

    whole = save_decoder(tmp_path, family, num_hidden_layers=1)
    module, seen = whole.model.layers[0], {}
    experts = next(each for name, each in module.named_modules() if name.endswith(".experts"))
    experts.register_forward_pre_hook(lambda _, arguments: seen.update(routing=arguments[1:]))
    module.post_attention_layernorm.register_forward_pre_hook(lambda _, x: seen.update(before=x[0]))
    module.register_forward_hook(lambda _, __, output: seen.update(output=output))
    whole(torch.from_numpy(TOKENS))
    (chosen, weights), expected = seen["routing"], seen["output"].flatten(0, 1)
    original_before = seen["before"].flatten(0, 1)

    model = open_model(tmp_path)
    stream = model.runner.start(TOKENS)
    with model.runner.layer(0) as layer:
        layer.precision = Precision.FINE
        trace = Trace(layer, stream.batches[0], model.residual_stream)
        original = OriginalPass(trace, stream, layer.matrices, model.routers(layer))
        original.run()
        attention = next(matrix for matrix in layer.matrices if "o_proj" in matrix.name)
        attention.weight += 0.1 * torch.randn_like(attention.weight)
        whole.get_parameter(attention.name).copy_(attention.weight)
        whole(torch.from_numpy(TOKENS))
        found = seen["before"].flatten(0, 1).clone()
        drift, quantized = found - original_before, QuantizedPass(original, stream)
        for [matrix] in trace.stages[-1]:
            choices, tokens = torch.where(matrix.expert == chosen.T)
            [sample] = quantized.samples(matrix)
            weight = weights[tokens, choices, None]
            found[tokens] += getattr(whole.config, "residual_multiplier", 1) * weight * sample.target
            divisors = (expected[tokens] / weight).square().sum(1)
            torch.testing.assert_close(sample.divisors, divisors, rtol=1e-3, atol=0)
    assert (found - expected).norm() < 0.05 * drift.norm()
