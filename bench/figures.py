"""Rewrites the figures in the docs, and the README's chart, from pytest-benchmark's JSON (`make figures`).

A page has `<!-- figures: NAME -->` and `<!-- end -->` around what the function of that name gives.
"""

import json
import re
import sys
from pathlib import Path

from bench.chart import bar_chart
from bench.goals import GOALS

ROOT = Path(__file__).parent.parent
HEADLINES = (
    "job-IQ3_M",
    "job-IQ2_M",
    "job-folder-granite",
    "quantize-Q4_K",
    "job-gguf",
    "verify-signed",
    "load",
)
HUGE_MODEL = 400e9


class Run:
    def __init__(self, path):
        data = json.loads(Path(path).read_text())
        self.machine = data["machine_info"]
        self.backend = self.machine["backend"]
        self.results = [case["extra_info"] for case in data["benchmarks"]]
        self.goals = self.by("goal")
        self.limits = {name: result["bytes_per_second"] for name, result in self.by("limit").items()}

    def by(self, key):
        return {result[key]: result for result in self.results if key in result}


def table(titles, rows):
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def rate(bytes_per_second):
    return f"{bytes_per_second / 1e9:.3g}"


def duration(seconds):
    units = (("h", 3600), ("min", 60), ("s", 1), ("ms", 1e-3), ("µs", 1e-6))
    unit, length = next((pair for pair in units if seconds >= pair[1]), units[-1])
    return f"{seconds / length:.3g} {unit}"


def against_goal(run, key):
    ratio, goal = run.goals[key]["ratio"], GOALS[key].goal_for(run.backend)
    text = f"{ratio:.0f}" if ratio >= 100 else f"{ratio:.2f}" if ratio < 10 else f"{ratio:.1f}"
    return [f"{goal:.3g}", text if float(text) >= round(goal, 2) else f"**{text}**"]


def setup(best, *_):
    cpu, peers = best.machine["cpu"], ", ".join(map(" ".join, best.machine["peers"].items()))
    return (
        f"Measured on {cpu['count']} cores of {cpu['brand_raw']} (family {cpu.get('family')}), "
        f"with Python {best.machine['python_version']}. Peers: {peers}."
    )


def goals(*runs):
    best, rows = runs[0], []
    for key, goal in GOALS.items():
        if not all(key in run.goals for run in runs):
            rows.append(
                [goal.title, goal.peer, f"{goal.goal:.3g}", "not measured", *[""] * (2 * len(runs) + 1)]
            )
            continue
        result = best.goals[key]
        speed = rate(result["bytes_per_second"]) if "bytes_per_second" in result else ""
        limit = f"{rate(best.limits[goal.limit])} {goal.limit}" if goal.limit else ""
        ratios = [cell for run in runs for cell in against_goal(run, key)]
        rows.append([goal.title, goal.peer, *ratios, duration(result["seconds"]), speed, limit])
    titles = [title for run in runs for title in ("Goal", run.backend)]
    return table(["Case", "Peer", *titles, "Time", "GB/s", "Machine's limit, GB/s"], rows)


def others(best, *_):
    rows = [
        [f"Peak memory: {GOALS[key].title}", f"{result['peak_bytes'] / 2**20:.0f} MiB", ""]
        for key, result in best.goals.items()
        if "peak_bytes" in result
    ]
    for name, result in best.by("compressed").items():
        rows.append([f"Size with zstd: {name}", f"{result['share']:.1%}", f"goal {result['largest']:.1%}"])
    result = best.goals["generate"]
    theirs = "float32 {peer_tokens_per_second:.1f}; llama.cpp {llama_cpp_tokens_per_second:.1f}".format(
        **result
    )
    rows.append([GOALS["generate"].title, f"{result['tokens_per_second']:.1f}", theirs])
    sizes = [f"{result[key] / 2**20:.0f} MiB" for key in ("weight_bytes", "peer_weight_bytes")]
    rows.append(["Memory of its weights", sizes[0], f"float32 {sizes[1]}"])
    return table(["", "apr", "Beside"], rows)


def types(best, *_):
    rows = [
        [
            name,
            f"{result['bits_per_weight']:.3g}",
            f"{result['relative_rmse']:.2%}",
            f"{result['ggml_relative_rmse']:.2%}",
            rate(result["bytes_per_second"]),
        ]
        for name, result in sorted(best.by("dtype").items(), key=lambda item: item[1]["relative_rmse"])
    ]
    return table(["Type", "Bits per weight", "Relative RMSE", "ggml's", "GB/s of float32"], rows)


def recipes(best, *_):
    results = [result for result in best.results if "mixed_by" in result]
    models = list(dict.fromkeys(result["model"] for result in results))
    cells = {(result["mixed_by"], result["model"]): _paired(result) for result in results}
    names = dict.fromkeys(name for name, _ in cells)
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


def scale(best, *_):
    rows = []
    for name, result in best.by("recipe").items():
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
    return table([*titles, "Cores that keep up with 1 GB/s"], rows)


def main(*paths):
    runs = [Run(path) for path in paths if Path(path).exists()]
    makers = {maker.__name__: maker for maker in (setup, goals, others, types, recipes, scale)}
    marked = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    for page in (ROOT / "docs").glob("*.md"):
        page.write_text(marked.sub(lambda at: f"{at[1]}{makers[at[2]](*runs)}\n{at[3]}", page.read_text()))
    bars = [(GOALS[key].title, GOALS[key].peer, runs[0].goals[key]["ratio"]) for key in HEADLINES]
    (ROOT / "docs" / "speed.svg").write_text(bar_chart(bars))


if __name__ == "__main__":
    main(*sys.argv[1:])
