"""With no text, how much less does apr lose than llama-quantize does with a publisher's mixed text?

Each file is scored beside the peer's, on real text of five kinds. A case takes from minutes to two hours, so
choose some with -k. Two can run side by side, each under `taskset` on a core of its own.
"""

import time
from contextlib import closing
from statistics import geometric_mean

import numpy as np
import pytest

import apr
from apr.conversion.encode import encode_plainly
from apr.conversion.measure import measure
from apr.conversion.plan import Planner
from apr.conversion.request import check_request
from apr.conversion.unpack import map_for_target, unpack_source
from apr.conversion.write import write
from apr.formats.opening import open_source
from apr.planning.plan import with_planned_shapes
from apr.tensors.options import Access
from bench import quality
from bench.goals import EFFORT_TIMES, EFFORT_TIMES_REACHED, OWN_TEXT_GOALS, OWN_TEXT_REACHED
from bench.real_texts import real_texts, shared_sample
from tests.hub import GRANITE_350M, GRANITE_MOE, OLMO_1B, SMOLLM_135M, model_folder, skip_if_missing

TUNED_ON, HELD_OUT = [SMOLLM_135M, GRANITE_350M], [GRANITE_MOE, OLMO_1B]
PEER_TOKENS = 65_536
WINDOWS, LENGTH, FIRST_SCORED = 48, 256, 32
QUARTERS = [slice(first, None, 4) for first in (0, 2, 1, 3)]
MOST_ERROR = 0.05


def peer_file(model, recipe):
    return quality.peer_file(model, recipe, shared_sample("mixed-calibration.txt"), PEER_TOKENS)


def options_of(model, case):
    goal = OWN_TEXT_GOALS[case]
    options = {"calibration": True, "effort": goal.effort, "threads": quality.THREADS, "sync": False}
    if goal.by_size:
        return options | {"target_size": peer_file(model, goal.peer).stat().st_size}
    return options | {"quantize": goal.peer}


def calibrate(model, paths):
    """Make the files of some cases in one pass, as a release does, but measure none of them."""
    with closing(open_source(model_folder(model), Access())) as source:
        requests = [
            check_request(source, str(paths[case]), "gguf", options_of(model, case)) for case in paths
        ]
        first = requests[0]
        unpacked = unpack_source(source, first.unpacking)
        mapped = map_for_target(unpacked, first.target, first.mapping)
        with measure(unpacked, mapped, *requests) as measurements:
            plans = map(Planner(mapped, measurements).plan, requests)
            plain = [encode_plainly(with_planned_shapes(mapped, plan), plan, None, first) for plan in plans]
            for request, encoded in zip(requests, measurements.calibrator.encode(plain), strict=True):
                write(encoded, request)


def score(model, paths):
    """Return each case's sizes, and its divergence beside the peer's on each kind of text."""
    pairs = {case: (path, peer_file(model, OWN_TEXT_GOALS[case].peer)) for case, path in paths.items()}
    texts, reference = real_texts(model_folder(model)), quality.reference(model)
    found = {kind: score_text(reference, pairs, text) for kind, text in texts.items()}
    return {
        case: {
            "size": ours.stat().st_size,
            "peer_size": theirs.stat().st_size,
            "kinds": {kind: each[case] for kind, each in found.items()},
        }
        for case, (ours, theirs) in pairs.items()
    }


def score_text(reference, pairs, text):
    """Score each case's pair of files on a quarter of the windows at a time, until its error is small."""
    scored, results = {case: [] for case in pairs}, {}
    for part in QUARTERS:
        files = list(dict.fromkeys(path for pair in pairs.values() for path in pair))
        losses = quality.divergences(reference, files, text, WINDOWS, LENGTH, FIRST_SCORED, part)
        for case, pair in pairs.items():
            scored[case].append(losses[[files.index(path) for path in pair]])
            results[case] = compared(*np.concatenate(scored[case], axis=1))
        if not (pairs := {case: pairs[case] for case in pairs if results[case]["error"] >= MOST_ERROR}):
            break
    return results


def compared(ours, theirs):
    """Return two files' mean divergence, and the relative standard error of their ratio, over the windows."""
    ours, theirs = ours.mean(-1), theirs.mean(-1)
    error = float(np.std(ours / ours.mean() - theirs / theirs.mean(), ddof=1) / len(ours) ** 0.5)
    return {"kl": float(ours.mean()), "peer_kl": float(theirs.mean()), "error": error, "windows": len(ours)}


def check(benchmark, model, results):
    """Hold each case to its goal, or else to what it has reached, within two standard errors."""
    benchmark.extra_info.update(own_text=model, cases=results)
    faults = []
    for case, result in results.items():
        goal, kinds = OWN_TEXT_GOALS[case], result["kinds"].values()
        ratios = np.array([kind["kl"] / kind["peer_kl"] for kind in kinds])
        errors = np.array([kind["error"] for kind in kinds])
        mean, error = geometric_mean(ratios), np.linalg.norm(errors) / len(errors)
        print(f"{model}, {case}: {mean:.3f} +- {error:.1%}; by kind {ratios.round(2)} +- {errors.round(3)}")
        most, worst = OWN_TEXT_REACHED.get((model, case)) or goal.for_model(model)
        if mean * (1 - 2 * error) > most or max(ratios * (1 - 2 * errors)) > worst:
            faults.append(f"{case} loses too much")
        if result["size"] > 1.001 * result["peer_size"]:
            faults.append(f"{case} is larger than the peer's file")
    assert not faults


def timed_job(model, path, case, monkeypatch):
    """Return the seconds of a whole conversion, and those in which the model wrote its text."""
    from apr.texts.samples import Sampler

    seconds, write_samples = {}, Sampler.write

    def timed_write(*arguments):
        started = time.perf_counter()
        samples = write_samples(*arguments)
        seconds["sampling"] = time.perf_counter() - started
        return samples

    with monkeypatch.context() as patch:
        patch.setattr(Sampler, "write", timed_write)
        seconds["job"] = apr.convert(model_folder(model), path, **options_of(model, case)).seconds
    return seconds


def make_and_check(benchmark, model, cases, folder):
    skip_if_missing(model)
    paths = {case: folder / f"{case}.gguf" for case in cases}
    benchmark.pedantic(calibrate, (model, paths), rounds=1)
    check(benchmark, model, score(model, paths))


@pytest.mark.parametrize("model", TUNED_ON + HELD_OUT)
def test_the_default_effort(benchmark, tmp_path, model):
    make_and_check(benchmark, model, ["Q4_K_M", "IQ3_M", "IQ2_M", "target size"], tmp_path)


@pytest.mark.parametrize("model", HELD_OUT)
def test_high_effort(benchmark, tmp_path, model):
    make_and_check(benchmark, model, ["high"], tmp_path)


@pytest.mark.parametrize("model", TUNED_ON)
def test_what_each_effort_costs(benchmark, tmp_path, monkeypatch, model):
    paths = {case: tmp_path / f"{case}.gguf" for case in ("low", "IQ3_M", "high")}

    def convert_each():
        return {case: timed_job(model, path, case, monkeypatch) for case, path in paths.items()}

    seconds = benchmark.pedantic(convert_each, rounds=1)
    usual, sampling = seconds["IQ3_M"]["job"], seconds["IQ3_M"]["sampling"]
    shares = {case: seconds[case]["job"] / usual for case in ("low", "high")}
    shares["sampling"] = sampling / (usual - sampling)
    benchmark.extra_info.update(efforts=shares, seconds=usual, threads=quality.THREADS)
    print(f"{model}: {seconds}")
    del paths["IQ3_M"]
    check(benchmark, model, score(model, paths))
    gates = EFFORT_TIMES | EFFORT_TIMES_REACHED.get(model, {})
    assert all(share <= gates[name] for name, share in shares.items())
