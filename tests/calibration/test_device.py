"""Where tensors are when a model runs on a GPU, as far as a stand-in for one can show."""

import shutil
from contextlib import closing
from unittest import mock

import numpy as np
import pytest

import apr
from apr.formats.opening import open_source
from apr.tensors.job import Job
from apr.tensors.options import Access
from tests.calibration.test_encoder import CALIBRATED, UNSEEN
from tests.decoders import TEXT, save_decoder
from tests.tiny import Gguf

pytestmark = [pytest.mark.models, pytest.mark.usefixtures("torch")]

FEW_TOKENS = CALIBRATED | {"calibration_tokens": 256}
SIZED = {"target_size": "8bpw", "calibration": [TEXT], "calibration_tokens": 256, "threads": 1}
ON_THE_GPU = "the model runs on cuda; --device cpu avoids that"


@pytest.fixture
def mock_gpu():
    from tests.mock_gpu import mock_gpu

    return mock_gpu


@pytest.fixture
def spilled(monkeypatch):
    """The sizes of the tensors that went to the temporary file."""
    from apr.runner.spill import Spill

    sizes, allocate = [], Spill._allocate
    monkeypatch.setattr(Spill, "_allocate", lambda spill, size: sizes.append(size) or allocate(spill, size))
    return sizes


def test_the_stand_in_refuses_what_a_gpu_refuses(torch, mock_gpu):
    with mock_gpu():
        here, there = torch.ones(2), torch.ones(2, device="cuda")
        assert ((there * 2).device.type, there.cpu().numpy().tolist()) == ("cuda", [1, 1])
        with pytest.raises(AssertionError, match="both devices"):
            here + there
        with pytest.raises(TypeError, match="numpy"):
            (here.to("cuda") + there).numpy()


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", SIZED), ("gpt2", FEW_TOKENS), ("mixtral", SIZED), ("gpt_oss", FEW_TOKENS)],
)
def test_streams_and_statistics_stay_on_the_gpu(tmp_path, mock_gpu, spilled, family, options):
    save_decoder(model := tmp_path / "model", family)
    with mock_gpu() as gpu:
        report = apr.convert(model, tmp_path / "gpu.apr", **options)
    assert ON_THE_GPU in report.notes
    assert gpu.operations["linalg_cholesky_ex"]
    assert not gpu.on_cpu["linalg_cholesky_ex"]
    assert not spilled
    apr.convert(model, tmp_path / "cpu.apr", **options)
    on_gpu, on_cpu = apr.evaluate(
        model, [tmp_path / "gpu.apr", tmp_path / "cpu.apr"], text=[UNSEEN], tokens=1024
    )
    assert on_gpu.kl == pytest.approx(on_cpu.kl, rel=0.15)


def test_streams_that_do_not_fit_go_to_the_disk(tmp_path, mock_gpu, spilled):
    save_decoder(model := tmp_path / "model")
    with mock_gpu():
        apr.convert(model, tmp_path / "roomy.apr", **FEW_TOKENS)
    with mock_gpu(free=1_600_000):
        assert ON_THE_GPU in apr.convert(model, tmp_path / "tight.apr", **FEW_TOKENS).notes
    assert spilled
    np.testing.assert_equal(*(apr.load(tmp_path / name, dtype="f32") for name in ("roomy.apr", "tight.apr")))


def test_a_small_gpu_writes_a_batch_in_parts_and_reads_no_matrix_from_the_disk(tmp_path, mock_gpu, spilled):
    from apr.runner.model import ModelRunner
    from apr.texts.prompts import Prompt
    from apr.texts.writer import Batch, Writer

    save_decoder(tmp_path)
    batch = Batch(range(40), [Prompt("prose", [0, token], False) for token in range(1, 41)])

    def write(free):
        with closing(open_source(tmp_path, Access())) as source, mock_gpu():
            runner = ModelRunner(source, Job(1)).load()
            with (
                mock.patch("torch.cuda.mem_get_info", return_value=(free, free)),
                closing(Writer(runner, "cuda", lambda done: heights.add(round(7 * done)))) as writer,
            ):
                return writer.write(batch, 8).tokens

    heights = set()  # Each of the seven steps reports a seventh of its rows.
    expected, found = write(1 << 40), write(200_000)
    assert heights == {40, 19, 2}
    assert (found == expected).mean() > 0.95  # Fewer rows can round a product differently.
    assert not spilled


def test_a_gpu_needs_disk_only_for_what_it_cannot_hold(run, tmp_path, mock_gpu, monkeypatch):
    save_decoder(tmp_path / "model")
    command = "convert", "model", "m.apr", "-q", "q4_0", "--calibrate", "--dry-run"
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=free))
    free = 1_000_000
    assert "calibrating needs" in run(*command, code=1).output
    with mock_gpu():
        run(*command)
        free = 10_000
        assert "calibrating needs" in run(*command, code=1).output


@pytest.mark.parametrize(
    ("free", "flags", "line"), [(1000, [], "runs on the CPU"), (1 << 40, ["--device", "cpu"], "")]
)
def test_the_cpu_takes_over(run, tmp_path, mock_gpu, free, flags, line):
    save_decoder(tmp_path / "model")
    (tmp_path / "text.txt").write_text(TEXT[:300], "utf-8")
    with mock_gpu(free) as gpu:
        result = run("convert", "model", "m.apr", "-q", "q4_0", "--calibrate", "text.txt", *flags)
    assert not gpu.operations
    assert line in result.stderr if line else "runs on" not in result.output


def test_evaluating_and_an_importance_matrix_give_the_cpus_figures(tmp_path, mock_gpu):
    save_decoder(model := tmp_path / "model", "mixtral")
    apr.convert(model, tmp_path / "m.apr", quantize="q4_0")
    found = {}
    for device in ("cuda", "cpu"):
        with mock_gpu() as gpu:
            apr.imatrix(model, [TEXT], tmp_path / "i.gguf", calibration_tokens=128, device=device)
            [result] = apr.evaluate(model, tmp_path / "m.apr", text=[TEXT], tokens=128, device=device)
        assert bool(gpu.operations) == (device == "cuda")
        found[device] = np.concatenate(
            [[result.kl], *map(np.ravel, Gguf(tmp_path / "i.gguf").tensors.values())]
        )
    np.testing.assert_allclose(found["cuda"], found["cpu"], rtol=1e-3, atol=1e-3)


def test_a_device_that_is_not_there_is_an_error(tmp_path, mock_gpu):
    save_decoder(model := tmp_path / "model")
    with mock_gpu(), pytest.raises(apr.UnsupportedError, match="no mps device"):
        apr.convert(model, tmp_path / "m.apr", **FEW_TOKENS, device="mps")
    with pytest.raises(ValueError, match="cpu, cuda, mps, not 'gpu'"):
        apr.convert(model, tmp_path / "m.apr", **FEW_TOKENS, device="gpu")
