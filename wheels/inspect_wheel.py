"""Prints the system requirements of a wheel's modules, and fails if a supported board could not load one."""

import io
import sys
import zipfile

from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerNeedSection

MAX_GLIBC = (2, 28)
LARGEST_PAGE_BYTES = {"AArch64": 64 << 10, "x64": 4 << 10}


def get_required_glibc(module: ELFFile) -> tuple[int, ...]:
    names = (
        version.name
        for section in module.iter_sections()
        if isinstance(section, GNUVerNeedSection)
        for _, versions in section.iter_versions()
        for version in versions
    )
    numbers = (name.removeprefix("GLIBC_").split(".") for name in names if name.startswith("GLIBC_"))
    return max((tuple(map(int, number)) for number in numbers), default=(2, 0))


def main(path: str) -> None:
    with zipfile.ZipFile(path) as wheel:
        modules = {name: ELFFile(io.BytesIO(wheel.read(name))) for name in wheel.namelist() if name.endswith(".so")}
    for name, module in modules.items():
        glibc = get_required_glibc(module)
        alignment = min(segment["p_align"] for segment in module.iter_segments("PT_LOAD"))
        print(f"{name}: glibc {'.'.join(map(str, glibc))}, segments aligned to {alignment >> 10} KB")
        if glibc[:2] > MAX_GLIBC:
            sys.exit(f"{name} needs glibc {glibc}, which is newer than {MAX_GLIBC}")
        if alignment < LARGEST_PAGE_BYTES[module.get_machine_arch()]:
            sys.exit(f"{name} would not load on a kernel with large pages")


if __name__ == "__main__":
    main(sys.argv[1])
