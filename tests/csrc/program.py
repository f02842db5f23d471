"""Builds a program of csrc/test together with the kernels."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CSRC = Path(__file__).parents[2] / "csrc"
FLAGS = ["-std=c11", "-ffp-contract=off", "-fno-math-errno", "-pthread"]
# The functions that a type's file defines have fixed parameters, of which most types need only some.
WARNINGS = [
    "-Wall",
    "-Wextra",
    "-Wno-unused-parameter",
    "-Wshadow",
    "-Wstrict-prototypes",
    "-Wvla",
    "-Werror",
]


def run(program, *arguments, cwd=None):
    assert shutil.which(program), f"{program} is not installed; docs/kernels.md lists what these tests need"
    result = subprocess.run([program, *arguments], capture_output=True, text=True, cwd=cwd, timeout=600)
    assert result.returncode == 0, result.stderr[-4000:]
    return result


def build_program(folder, main, compiler, *options):
    """As in setup.py, each file of kernels is compiled once for each backend."""
    jobs = [[source] for source in (*CSRC.glob("*.c"), CSRC / "test" / main)]
    for kernel in (*CSRC.glob("types/*.c"), *CSRC.glob("kernels/*.c")):
        jobs += [[backend, f'-DSOURCE="{kernel}"'] for backend in CSRC.glob("backends/*.c")]
    objects = [folder / f"{number}.o" for number in range(len(jobs))]

    def compile_one(job, target):
        run(compiler, *FLAGS, *WARNINGS, *options, "-c", *job, "-o", target)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_one, jobs, objects))
    run(compiler, *options, *objects, "-lm", "-pthread", "-o", folder / "program")
    return folder / "program"
