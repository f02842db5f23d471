"""Record benchmark runs in bench/measured.jsonl, and rewrite the docs' figures and the README's charts.

    python -m bench.figures [JSON ...]

Each JSON is a run of pytest-benchmark, whole or partial. In a page, the text between
`<!-- figures: NAME -->` and `<!-- end -->` is replaced by what the function of that name returns.
"""

import json
import math
import re
import sys
from pathlib import Path
from statistics import geometric_mean, mode

from apr.planning.recipes import RECIPES
from bench import measured
from bench.chart import bar_chart, quality_chart
from bench.goals import CALIBRATED_JOBS, EFFORT_TIMES, FLOORS, GOALS, OWN_TEXT_GOALS, QUALITY_GOALS
from bench.real_texts import KINDS
from tests.hub import GRANITE_MOE

ROOT = Path(__file__).parent.parent
BACKENDS = {"avx512": "AVX-512", "avx2": "AVX2", "neon": "NEON"}
CHART = ("job-IQ3_M", "job-folder-smollm", "release-llama", "quantize-Q4_K", "job-gguf", "load")
HUGE_MODEL = 400e9


class Latest:
    """The latest measurement of each case: on each backend, and on the best backend that has one."""

    def __init__(self, rows):
        rows = sorted(rows, key=lambda row: row["date"])
        on = {name: {row["case"]: row for row in rows if row["backend"] == name} for name in BACKENDS}
        self.on = {backend: cases for backend, cases in on.items() if cases}
        self.best = {case: row for cases in reversed(self.on.values()) for case, row in cases.items()}
        # This is each backend's usual CPU. The tables mark a figure that comes from another one.
        self.cpus = {
            backend: mode(row["cpu"] for row in cases.values()) for backend, cases in self.on.items()
        }

    def by(self, key):
        """Return the rows that have this field, by its value."""
        return {row[key]: row for row in self.best.values() if key in row}


def table(titles, rows):
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def rate(bytes_per_second):
    return f"{bytes_per_second / 1e9:.3g}"


def duration(seconds):
    units = (("h", 3600), ("min", 60), ("s", 1), ("ms", 1e-3), ("µs", 1e-6))
    unit, length = next((pair for pair in units if seconds >= pair[1]), units[-1])
    return f"{seconds / length:.3g} {unit}"


def measured_on(results):
    return f"\n\nMeasured on {' and '.join(sorted({result['cpu'] for result in results}))}."


def ratio_cell(latest, backend, key):
    if not (result := latest.on[backend].get(key)):
        return "not measured"
    ratio = result["ratio"]
    text = f"{ratio:.0f}" if ratio >= 100 else f"{ratio:.2f}" if ratio < 10 else f"{ratio:.1f}"
    if float(text) < round(GOALS[key].for_backend(backend), 2):
        text = f"**{text}**"
    return text if result["cpu"] == latest.cpus[backend] else f"{text} ({result['cpu']})"


def time_cell(latest, key):
    seconds = latest.best.get(key, {}).get("seconds")
    return duration(seconds) if seconds else ""


def setup(latest):
    row = latest.best["setup"]
    columns = " and ".join(f"{BACKENDS[backend]} on {cpu}" for backend, cpu in latest.cpus.items())
    peers = ", ".join(map(" ".join, row["peers"].items()))
    return (
        f"{columns}, unless a figure names another CPU, with {row['cores']} cores "
        f"and Python {row['python_version']}. Peers: {peers}."
    )


def gated(latest):
    rows = []
    for key in reversed(FLOORS):  # Quality and whole jobs come first, and kernels last.
        goal, cells = GOALS[key], []
        for backend in latest.on:
            bounds = f"{goal.for_backend(backend):.3g}, {FLOORS[key].for_backend(backend):.3g}"
            cells += [ratio_cell(latest, backend, key), bounds]
        rows.append([goal.title, goal.peer, *cells, time_cell(latest, key)])
    titles = [title for backend in latest.on for title in (BACKENDS[backend], "Goal, floor")]
    return table(["Case", "Peer", *titles, "apr's time"], rows)


def goals(latest):
    rows = []
    for key, goal in GOALS.items():
        result = latest.best.get(key, {})
        ratios = [
            cell
            for backend in latest.on
            for cell in (f"{goal.for_backend(backend):.3g}", ratio_cell(latest, backend, key))
        ]
        speed = rate(result["bytes_per_second"]) if "bytes_per_second" in result else ""
        limit = latest.by("limit").get(goal.limit, {})
        same_cpu = limit and limit["cpu"] == result.get("cpu")
        bound = f"{rate(limit['bytes_per_second'])} {goal.limit}" if same_cpu else ""
        rows.append([goal.title, goal.peer, *ratios, time_cell(latest, key), speed, bound])
    titles = [title for backend in latest.on for title in ("Goal", BACKENDS[backend])]
    return table(["Case", "Peer", *titles, "Time", "GB/s", "Machine's limit, GB/s"], rows)


def others(latest):
    peaks = {
        key: each
        for key, each in latest.by("goal").items()
        if "peak_bytes" in each and key not in CALIBRATED_JOBS
    }
    rows = [
        [f"Peak memory: {GOALS[key].title}", f"{each['peak_bytes'] / 2**20:.0f} MiB", ""]
        for key, each in peaks.items()
    ]
    for name, result in latest.by("compressed").items():
        rows.append([f"Size with zstd: {name}", f"{result['share']:.1%}", f"goal {result['largest']:.1%}"])
    for key in ("generate-int8", "generate"):
        result, goal = latest.best[key], GOALS[key]
        theirs = f"{goal.peer} {result['peer_tokens_per_second']:.1f}"
        rows.append([f"{goal.title}, on {result['cpu']}", f"{result['tokens_per_second']:.1f}", theirs])
    result = latest.best["generate"]
    sizes = [f"{result[key] / 2**20:.0f} MiB" for key in ("weight_bytes", "peer_weight_bytes")]
    rows.append(["Memory of SmolLM2-360M's weights in Q4_0", sizes[0], f"float32 {sizes[1]}"])
    return table(["", "apr", "Beside"], rows) + measured_on([result, *peaks.values()])


def types(latest):
    rows = [
        [
            name,
            f"{result['bits_per_weight']:.3g}",
            f"{result['relative_rmse']:.2%}",
            f"{result['ggml_relative_rmse']:.2%}",
            rate(result["bytes_per_second"]),
        ]
        for name, result in sorted(latest.by("dtype").items(), key=lambda item: item[1]["relative_rmse"])
    ]
    return table(
        ["Type", "Bits per weight", "Relative RMSE", "ggml's", "GB/s of float32"], rows
    ) + measured_on(latest.by("dtype").values())


def recipes(latest):
    results = [result for result in latest.best.values() if "mixed_by" in result]
    models = sorted({result["model"] for result in results})
    cells = {(result["mixed_by"], result["model"]): _paired(result) for result in results}
    names = [name for name in RECIPES if any((name, model) in cells for model in models)]
    rows = [
        [name, *(cell for model in models for cell in cells.get((name, model), ["", ""]))] for name in names
    ]
    titles = [
        title for model in models for title in (f"{model.rpartition('/')[2]}: KL", "Over llama-quantize's")
    ]
    return table(["Recipe", *titles], rows)


def _paired(result):
    ratio, error = (result[key] / result["peer_kl"] for key in ("kl", "difference_error"))
    return [f"{result['kl']:.3g}", f"{ratio:.2f} ± {error:.2f}"]


def rounding(latest):
    rows = [
        [name, *(f"{result[key]:.4f}" for key in ("float32", "int8"))]
        for name, result in sorted(latest.by("rounded").items())
    ]
    return table(["Model", "float32 activations", "int8"], rows)


def calibration(latest):
    results = dict(sorted(latest.by("calibrated").items()))
    cells = {
        (model, pair["own"], pair["other"], pair["text"]): pair
        for model, result in results.items()
        for pair in result["pairs"]
    }

    def cell(key, goal):
        ratio = _paired(cells[key])[1]
        return f"**{ratio}**" if float(ratio.split()[0]) > goal else ratio

    rows = [
        [title, text, f"{goal:g}", *(cell((model, *pair, text), goal) for model in results)]
        for pair, (title, *goals) in QUALITY_GOALS.items()
        for text, goal in zip(("like", "unlike"), goals, strict=True)
    ]
    return table(["File", "Text", "Goal", *(model.rpartition("/")[2] for model in results)], rows)


def own_text_cases(latest):
    """Return the results of bench/test_own_text.py, by model and then by case."""
    found = {}
    for row in latest.best.values():
        if "own_text" in row:
            found.setdefault(row["own_text"], {}).update(row["cases"])
    return found


def own_text(latest):
    rows, models = [], own_text_cases(latest)
    for case, goal in OWN_TEXT_GOALS.items():
        for model in sorted(model for model in models if case in models[model]):
            kinds = models[model][case]["kinds"].values()
            ratios = [kind["kl"] / kind["peer_kl"] for kind in kinds]
            error = math.hypot(*(kind["error"] for kind in kinds)) / len(kinds)
            (mean, worst), reached = goal.for_model(model), geometric_mean(ratios)
            cells = [
                *(_marked(ratio, worst) for ratio in ratios),
                f"{_marked(reached, mean)} ± {reached * error:.2f}",
            ]
            rows.append([goal.title, model.rpartition("/")[2], *cells, f"{mean:g}, {worst:g}"])
    return table(["File", "Model", *map(str.title, KINDS), "Geometric mean", "Goal: mean, worst"], rows)


def efforts(latest):
    rows, results = [], [row for row in latest.best.values() if "efforts" in row]
    for row in results:
        cells = [_marked(row["efforts"][name], most) for name, most in EFFORT_TIMES.items()]
        rows.append(
            [row["own_text"].rpartition("/")[2], str(row["threads"]), duration(row["seconds"]), *cells]
        )
    goals = [f"{goal:.2g}" for goal in EFFORT_TIMES.values()]
    titles = [
        "Threads",
        "`normal`",
        "`low`, over that",
        "`high`, over that",
        "Writing the text, over the rest",
    ]
    return table(["IQ3_M of", *titles], [*rows, ["Goal", "", "", *goals]]) + measured_on(results)


def _marked(ratio, most):
    return f"**{ratio:.2f}**" if round(ratio, 2) > most else f"{ratio:.2f}"


def calibrated_jobs(latest):
    rows = []
    for backend, cases in latest.on.items():
        for key, result in ((key, cases[key]) for key in CALIBRATED_JOBS if key in cases):
            share, most = 1 / result["ratio"], 1 / GOALS[key].for_backend(backend)
            share_cell = f"**{share:.2f}**" if round(share, 2) > round(most, 2) else f"{share:.2f}"
            times = [f"{result[each]:.0f} s" for each in ("seconds", "peer_seconds")]
            memory, where = (
                f"{result['peak_bytes'] / 2**20:,.0f} MiB",
                f"{BACKENDS[backend]}, {result['cpu']}",
            )
            rows.append([GOALS[key].title, where, *times, share_cell, f"{most:.2g}", memory])
    titles = ["Job", "Kernels", "apr", "Peer", "apr over the peer", "Goal", "Peak memory"]
    losses = [
        [GOALS[key].title, GOALS[key].peer, text, *_paired(result[text])]
        for key, result in latest.by("goal").items()
        for text in ("like", "unlike")
        if text in result
    ]
    return table(titles, rows) + "\n\n" + table(["Job", "Peer", "Text", "KL", "Over the peer's"], losses)


def scale(latest):
    rows = []
    for name, result in latest.by("recipe").items():
        core_seconds = HUGE_MODEL / result["weights_per_second"]
        moved = HUGE_MODEL * (2 + result["bits"] / 8)
        rows.append(
            [
                name,
                f"{result['weights_per_second'] / 1e6:,.0f} million",
                duration(core_seconds),
                f"{moved / 1e9:,.0f} GB",
                duration(moved / 1e9),
                f"{core_seconds / (moved / 1e9):.1f}",
            ]
        )
    titles = ["Recipe", "Weights a second, one core", "One core's time", "Read and written", "At 1 GB/s"]
    return table([*titles, "Cores that keep up with 1 GB/s"], rows) + measured_on(
        latest.by("recipe").values()
    )


def main(*paths):
    measured.record(json.loads(Path(path).read_text()) for path in paths)
    latest = Latest(measured.read())
    makers = {
        maker.__name__: maker
        for maker in (
            setup,
            gated,
            goals,
            others,
            types,
            recipes,
            rounding,
            calibration,
            own_text,
            efforts,
            calibrated_jobs,
            scale,
        )
    }
    marked = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    for page in (ROOT / "docs").glob("*.md"):
        page.write_text(marked.sub(lambda at: f"{at[1]}{makers[at[2]](latest)}\n{at[3]}", page.read_text()))
    bars = [(GOALS[key].title, GOALS[key].peer, latest.best[key]["ratio"]) for key in CHART]
    (ROOT / "docs" / "speed.svg").write_text(bar_chart(bars))
    (ROOT / "docs" / "quality.svg").write_text(
        quality_chart(GRANITE_MOE, own_text_cases(latest)[GRANITE_MOE])
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
