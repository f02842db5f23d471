"""The `compare` fixture, which times apr beside a peer and, with --gate, holds the ratio to its floor."""

import time
from importlib import metadata

import pytest

import apr
from bench.goals import GOALS

PEERS = (
    "numpy",
    "llama-cpp-python",
    "gguf",
    "isal",
    "safetensors",
    "model-signing",
    "tensorizer",
    "zipnn",
    "torch",
    "transformers",
)

_ratios = []


def pytest_addoption(parser):
    parser.addoption("--gate", action="store_true", help="fail when a ratio to a peer is below its floor")


def pytest_benchmark_update_machine_info(machine_info):
    installed = {
        package.name.lower().replace("_", "-"): package.version for package in metadata.distributions()
    }
    machine_info["backend"] = apr.backend()
    machine_info["peers"] = {name: installed[name] for name in PEERS if name in installed}


def pytest_terminal_summary(terminalreporter):
    if _ratios:
        terminalreporter.section(f"ratios to the peers, on {apr.backend()}")
    for key, ratio in _ratios:
        goal = GOALS[key]
        terminalreporter.line(
            f"{key:28} {ratio:8.2f}x {goal.peer:30} "
            f"goal {goal.goal_for(apr.backend()):5.2f}  floor {goal.floor_for(apr.backend()):5.2f}"
        )


def _timed(function):
    start = time.perf_counter()
    result = function()
    seconds = time.perf_counter() - start
    del result  # Freeing it is not part of the work.
    return seconds


@pytest.fixture
def compare(benchmark, request):
    """compare(key, ours, peer, nbytes=, rounds=, setup=) returns what `ours` returned last, to be checked.

    The two take turns, so that a slow spell of the machine hits both, and the ratio is of their best times.
    `setup` runs untimed before each call of either. Further figures go in `benchmark.extra_info`.
    """
    sessions = request.config._benchmarksession

    def run(key, ours, peer, *, nbytes=None, rounds=15, setup=lambda: None):
        goal, peer_times = GOALS[key], []
        floor = goal.floor_for(apr.backend())

        def peers_turn():
            setup()
            peer_times.append(_timed(peer))
            setup()

        benchmark.group = key
        result = benchmark.pedantic(ours, setup=peers_turn, rounds=rounds)
        our_stats = benchmark.stats
        if min(peer_times) / min(our_stats.stats.data) < floor:  # Once more, before blaming the code.
            for _ in range(rounds):
                peers_turn()
                our_stats.update(_timed(ours))
        seconds = min(our_stats.stats.data)
        ratio = min(peer_times) / seconds

        peer_stats = type(our_stats)(benchmark, our_stats.iterations, our_stats.options)
        peer_stats.name, peer_stats.fullname = f"{key}: {goal.peer}", f"{our_stats.fullname}::peer"
        peer_stats.extra_info = {}
        for peer_time in peer_times:
            peer_stats.update(peer_time)
        sessions.benchmarks.append(peer_stats)

        benchmark.extra_info.update(goal=key, ratio=ratio, seconds=seconds, peer_seconds=min(peer_times))
        if nbytes:
            benchmark.extra_info["bytes_per_second"] = nbytes / seconds
        _ratios.append((key, ratio))
        if request.config.getoption("--gate") and ratio < floor:
            pytest.fail(
                f"{goal.title}: {ratio:.2f}x {goal.peer}, below the floor of {floor:.2f}x", pytrace=False
            )
        return result

    return run
