"""Builds the two native modules. Instruction sets are chosen in the sources, so no flag here names a processor."""

from pathlib import Path

from Cython.Build import cythonize
from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import Extension, setup
from setuptools.command.build_py import build_py


def files(pattern: str) -> list[str]:
    return sorted(map(str, Path("csrc").rglob(pattern)))


class WithKernels(build_py):
    """Ships the OpenCL kernels inside the package. An editable install reads them where they are."""

    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            self.copy_tree("cl", str(Path(self.build_lib, "edgeinfer", "cl")))


# Kernels write each fused multiply-add explicitly, so that a row's result never depends on the tile that computed it.
FLAGS = ["-O3", "-g0", "-ffp-contract=off", "-fno-math-errno"]

core = Pybind11Extension(
    "edgeinfer._core",
    files("*.cpp"),
    depends=[*files("*.h"), "cl/params.h"],
    include_dirs=["csrc"],
    cxx_std=20,
    extra_compile_args=[*FLAGS, "-Wall", "-Wextra", "-Wno-psabi"],
)
sampling = Extension("edgeinfer._sampling", ["edgeinfer/_sampling.pyx"], extra_compile_args=FLAGS)

ParallelCompile("EDGEINFER_BUILD_JOBS").install()
setup(ext_modules=[core, *cythonize([sampling], build_dir="build")], cmdclass={"build_py": WithKernels})
