"""Builds the one extension. Everything else about the package is in pyproject.toml."""

from concurrent.futures import ThreadPoolExecutor
from glob import glob
from os.path import exists, getmtime

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Contraction would make the quantized bytes depend on the CPU. Each ISA is enabled in its own source
# file, never here, so that one build runs on every CPU of the architecture.
FLAGS = ["-std=c11", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", "-pthread"]


class IncrementalBuild(build_ext):
    """Compiles only the sources that changed, side by side."""

    def build_extension(self, extension):
        compile_sources = self.compiler.compile

        def compile_stale(sources, output_dir, **options):
            def compile_one(source):
                [target] = self.compiler.object_filenames([source], output_dir=output_dir)
                newest = max(map(getmtime, [source, *extension.depends]))
                if self.force or not exists(target) or getmtime(target) <= newest:
                    compile_sources([source], output_dir=output_dir, **options)
                return target

            with ThreadPoolExecutor(4) as pool:
                return list(pool.map(compile_one, sources))

        self.compiler.compile = compile_stale
        super().build_extension(extension)


kernels = Extension(
    "apr._kernels",
    sources=["apr/_kernels.pyx", *sorted(glob("csrc/*.c"))],
    depends=["setup.py", *sorted(glob("csrc/**/*.h", recursive=True))],
    include_dirs=["csrc"],
    libraries=["m"],
    extra_compile_args=FLAGS,
    extra_link_args=["-pthread"],
)

setup(ext_modules=cythonize([kernels], build_dir="build"), cmdclass={"build_ext": IncrementalBuild})
