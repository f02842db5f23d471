"""`make fuzz`: atheris on each parser, and libFuzzer with sanitizers on the C.

An input that fails is left in tests/fuzz/found, where the tests replay it once it is committed.
"""

import argparse
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOUND = Path(__file__).parent / "found"
PARSERS = ("aprn", "bincode", "apr1", "v2", "gguf", "safetensors")


def flags(name, seconds):
    corpus = ROOT / "build" / "fuzz" / name
    corpus.mkdir(parents=True, exist_ok=True)
    limits = [f"-max_total_time={seconds}", "-timeout=20", "-rss_limit_mb=1024", "-max_len=16384"]
    return [str(corpus), *limits, f"-artifact_prefix={FOUND}/{name}-"]


def fuzz_parser(name, seconds):
    import atheris

    with atheris.instrument_imports(include=["apr"]):
        from tests.fuzz.targets import TARGETS

        seeds = TARGETS[name].seeds()
        for seed in seeds:  # Parsers are imported on first use, which must be here.
            TARGETS[name].run(seed)
    arguments = flags(name, seconds)
    for number, seed in enumerate(seeds):
        Path(arguments[0], f"seed-{number}").write_bytes(seed)
    atheris.Setup([sys.argv[0], *arguments], TARGETS[name].run)
    atheris.Fuzz()


def fuzz_kernels(seconds):
    from tests.csrc.program import build_program

    arguments, folder = flags("kernels", seconds), ROOT / "build" / "fuzz" / "kernels-fuzzer-objects"
    folder.mkdir(exist_ok=True)
    sanitized = ["-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all", "-gline-tables-only"]
    program = build_program(folder, "fuzz.c", "clang", "-O1", *sanitized)
    sys.exit(subprocess.run([program, *arguments], check=False).returncode)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=[*PARSERS, "kernels"])
    parser.add_argument("--seconds", type=int, default=300, help="for each target")
    arguments = parser.parse_args()
    FOUND.mkdir(exist_ok=True)
    if arguments.targets == ["kernels"]:
        fuzz_kernels(arguments.seconds)
    elif len(arguments.targets) == 1:
        fuzz_parser(arguments.targets[0], arguments.seconds)
    else:  # A fuzzer never returns, so each gets a process.
        command = [sys.executable, "-m", "tests.fuzz.run", f"--seconds={arguments.seconds}"]
        failed = [
            name for name in arguments.targets if subprocess.run([*command, name], check=False).returncode
        ]
        sys.exit(f"faults in: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
