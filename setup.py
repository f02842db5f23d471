"""Builds the one extension. Everything else about the package is in pyproject.toml."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Contraction would make the quantized bytes depend on the CPU. Each instruction set is enabled in its file of
# csrc/backends, never here, so that one build runs on every CPU of the architecture.
FLAGS = ["-std=c11", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", "-pthread"]

# Each file of kernels is compiled once for each backend, whose file includes it as SOURCE.
BACKENDS = sorted(glob("csrc/backends/*.c"))
KERNELS = sorted([*glob("csrc/types/*.c"), *glob("csrc/kernels/*.c")])


def last_change(path):
    """When a file, or any file that it includes in quotes, last changed."""
    names = re.findall(r'^#include "(.+)"', path.read_text("utf-8"), re.MULTILINE)
    headers = [folder / name for name in names for folder in (path.parent, Path("csrc"))]
    return max([path.stat().st_mtime, *(last_change(header) for header in headers if header.exists())])


class IncrementalBuild(build_ext):
    """Compiles only what a change affects, side by side."""

    def build_extension(self, extension):
        compile_sources = self.compiler.compile

        def compile_stale(sources, output_dir, macros, **options):
            def compile_one(source, kernel):
                folder = os.path.join(output_dir, Path(kernel).stem) if kernel else output_dir
                [target] = self.compiler.object_filenames([source], output_dir=folder)
                newest = max(last_change(Path(path)) for path in (source, kernel, "setup.py") if path)
                if self.force or not os.path.exists(target) or os.path.getmtime(target) <= newest:
                    defined = [("SOURCE", f'"../../{kernel}"')] if kernel else []
                    compile_sources([source], output_dir=folder, macros=[*macros, *defined], **options)
                return target

            jobs = [(source, None) for source in sources]
            jobs += [(backend, kernel) for kernel in KERNELS for backend in BACKENDS]
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda job: compile_one(*job), jobs))

        self.compiler.compile = compile_stale
        super().build_extension(extension)


kernels = Extension(
    "apr._kernels",
    sources=["apr/_kernels.pyx", *sorted(glob("csrc/*.c"))],
    depends=["setup.py", *BACKENDS, *KERNELS, *sorted(glob("csrc/**/*.h", recursive=True))],
    include_dirs=["csrc"],
    libraries=["m"],
    extra_compile_args=FLAGS,
    extra_link_args=["-pthread"],
)

setup(ext_modules=cythonize([kernels], build_dir="build"), cmdclass={"build_ext": IncrementalBuild})
