"""Builds csrc/test with each compiler, sanitizer and architecture, and runs it on real and emulated CPUs."""

import functools
import platform
from pathlib import Path

import pytest

import apr
from tests.csrc.program import build_program, run

pytestmark = pytest.mark.native

HOST = {"arm64": "aarch64"}.get(platform.machine(), platform.machine())
SANITIZERS = ["-O1", "-gline-tables-only", "-fno-sanitize-recover=all", "-fsanitize=address,undefined"]

# Of the bytes that each encoder gives for check.c's inputs, as TYPE=CRC32. One changes only with its encoder.
CHECKSUMS = Path(__file__).with_name("checksums.txt").read_text().split()


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    @functools.cache
    def build(compiler, *options, main="check.c"):
        return build_program(tmp_path_factory.mktemp("native"), main, compiler, *options)

    return build


def emulate(build, compiler, architecture, cpu, *arguments):
    if compiler == "clang":
        program = build("clang", "-O3", f"--target={architecture}-linux-gnu")
    else:
        program = build("gcc" if architecture == HOST else f"{architecture}-linux-gnu-gcc", "-O3")
    libraries = [] if architecture == HOST else ["-L", f"/usr/{architecture}-linux-gnu"]
    return run(f"qemu-{architecture}", *libraries, "-cpu", cpu, program, *arguments).stdout.split()


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_backends_agree_on_this_cpu(build, compiler):
    assert run(build(compiler, "-O3")).stdout.split() == [*apr.backends(), *CHECKSUMS]


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_neon_agrees(build, compiler):
    assert emulate(build, compiler, "aarch64", "cortex-a72") == ["scalar", "neon", *CHECKSUMS]


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_arm_s_dot_product_agrees(build, compiler):
    assert emulate(build, compiler, "aarch64", "neoverse-n1", "--products") == ["scalar", "neon"]


@pytest.mark.parametrize(("cpu", "backends"), [("Nehalem", ["scalar"]), ("Haswell", ["scalar", "avx2"])])
def test_a_backend_uses_only_what_its_oldest_x86_cpu_has(build, cpu, backends):
    assert emulate(build, "gcc", "x86_64", cpu) == [*backends, *CHECKSUMS]


@pytest.mark.parametrize(
    ("cpu", "backends"),
    [
        ("SandyBridge", ["scalar"]),
        ("Haswell,-xsave", ["scalar"]),  # as under a system that does not save the wide registers
        ("Haswell,-f16c", ["scalar"]),
        ("Haswell,-pclmulqdq", ["scalar", "avx2"]),
    ],
)
def test_dispatch_checks_each_x86_feature(build, cpu, backends):
    assert emulate(build, "gcc", "x86_64", cpu, "--brief") == backends


def test_sanitizers_find_nothing(build):
    assert run(build("clang", *SANITIZERS)).stdout.split() == [*apr.backends(), *CHECKSUMS]


def test_a_short_fuzzing_run_finds_nothing(build, tmp_path):
    program = build("clang", *SANITIZERS, "-fsanitize=fuzzer", main="fuzz.c")
    assert "Done 3000 runs" in run(program, "-runs=3000", "-seed=1", "-len_control=0", cwd=tmp_path).stderr
