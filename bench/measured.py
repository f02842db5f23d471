"""The committed table of measurements, from which the gate's floors and the docs' figures follow.

measured.jsonl has one line for each case, CPU and backend: the latest `extra_info` of that benchmark.
"""

import json
from functools import cache
from pathlib import Path

from bench.goals import GOALS

TABLE = Path(__file__).with_name("measured.jsonl")
SHARE_OF_MEASURED = 0.75
SHARE_ON_OTHER_CPU = 0.5  # Ratios differ by this much between Zen 4 and Zen 5.
SHARE_OF_GOAL = 0.5  # until a case has been measured
NEON_SHARE_OF_AVX2 = 0.4  # until it has been measured on ARM

# By vendor, family and model numbers
_CPU_NAMES = {
    "AuthenticAMD": {
        (25, range(0x10)): "Zen 3",
        (25, range(0x10, 0x20)): "Zen 4",
        (26, range(0x80)): "Zen 5",
    },
    "GenuineIntel": {
        (6, (85,)): "Skylake",
        (6, (106, 108)): "Ice Lake",
        (6, (143,)): "Sapphire Rapids",
        (6, (207,)): "Emerald Rapids",
    },
}


def cpu_name(cpu):
    """A CPU's microarchitecture, from py-cpuinfo's description. A virtual machine's brand may not tell it."""
    family, model = cpu.get("family"), cpu.get("model", 0)
    for (named_family, models), name in _CPU_NAMES.get(cpu.get("vendor_id_raw"), {}).items():
        if family == named_family and model in models:
            return name
    return cpu.get("brand_raw", cpu["arch"]) + (f" (family {family}, model {model})" if family else "")


@cache
def this_cpu():
    import cpuinfo

    return cpu_name(cpuinfo.get_cpu_info())


def read(table=TABLE):
    return [json.loads(line) for line in table.read_text("utf-8").splitlines()]


def floor(rows, key, cpu, backend):
    """Three quarters of this CPU's own ratio, or else half of the lowest that any CPU has on this backend."""
    if not GOALS[key].gated:
        return 0
    if GOALS[key].portable:
        return SHARE_OF_MEASURED * min(row["ratio"] for row in rows if row["case"] == key)
    if backend == "scalar":  # which must fail the gate
        return floor(rows, key, cpu, "avx2")
    ratios = {row["cpu"]: row["ratio"] for row in rows if (row["case"], row["backend"]) == (key, backend)}
    if ratios:
        return SHARE_OF_MEASURED * ratios[cpu] if cpu in ratios else SHARE_ON_OTHER_CPU * min(ratios.values())
    if backend == "neon":
        return NEON_SHARE_OF_AVX2 * min(floor(rows, key, cpu, "avx2"), GOALS[key].goal_for(backend))
    return SHARE_OF_GOAL * GOALS[key].goal_for(backend)


def record(runs, table=TABLE):
    """Replace the rows of the cases in these runs of pytest-benchmark, and keep the others.

    Of a case's several ratios the lowest is kept, since a lucky one would set a floor that later runs miss.
    """
    new = sorted((row for run in runs for row in _rows_of(run)), key=lambda row: -row.get("ratio", 0))
    latest = {(row["case"], row["cpu"], row["backend"]): row for row in [*read(table), *new]}
    kept = [row for _, row in sorted(latest.items()) if "goal" not in row or row["goal"] in GOALS]
    table.write_text("".join(json.dumps(row) + "\n" for row in kept), "utf-8")


def _rows_of(run):
    machine = run["machine_info"]
    setup = {key: machine[key] for key in ("python_version", "peers", "limited")}
    results = {"setup": setup | {"cores": machine["cpu"]["count"]}}
    for case in run["benchmarks"]:
        if result := case["extra_info"]:
            results[result.get("goal", case["fullname"])] = result
    where = {"cpu": cpu_name(machine["cpu"]), "backend": machine["backend"], "date": run["datetime"][:16]}
    return [{"case": case} | where | _rounded(result) for case, result in results.items()]


def _rounded(result):
    return json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.4g}"))
