"""Building and running an export whose prefix is `model`: on this computer, and on a Cortex-M."""

import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wshadow", "-Werror"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# No MPS2 board of QEMU has a Cortex-M0. The M3 runs its code.
BOARDS = {"m0": "mps2-an385", "m3": "mps2-an385", "m4": "mps2-an386", "m7": "mps2-an500"}
KIT = Path(__file__).with_name("cortex_m")

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler, as cc")
needs_cortex_m = pytest.mark.skipif(
    not all(map(shutil.which, ["arm-none-eabi-gcc", "qemu-system-arm"])),
    reason="needs arm-none-eabi-gcc and qemu-system-arm",
)


class Counts(NamedTuple):
    wrong: int  # output values, on the test vectors
    instructions: int  # of one run, to within 40
    stack: int  # bytes
    flash: int  # bytes of model.c, with its code


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, timeout=600, **options)
    assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")[:4000]
    return done.stdout


def on_host(folder, *flags):
    """The run of the export's own test program."""
    program = folder / "program"
    output_of("cc", *STRICT, *flags, folder / "model.c", folder / "model_test.c", "-o", program)
    return subprocess.run([program], stdout=subprocess.PIPE, timeout=600)


def on_cortex_m(folder, scratch, cpu="m4", level="-O2"):
    """It is linked with the compiler's own helpers alone, so a call of any library fails."""
    network, program = scratch / "model.o", scratch / "model.elf"
    gcc = ["arm-none-eabi-gcc", f"-mcpu=cortex-{cpu}", "-mthumb", level, *STRICT]
    output_of(*gcc, "-c", folder / "model.c", "-o", network)
    sources = [KIT / "start.c", folder / "model_test.c", network]
    linking = ["-nostdlib", "-T", KIT / "board.ld", "-lgcc", "-o", program]
    output_of(*gcc, "-DMODEL_NO_MAIN", "-I", folder, *sources, *linking)
    printed = output_of(
        *("qemu-system-arm", "-M", BOARDS[cpu], "-nodefaults", "-display", "none", "-nic", "none"),
        *("-chardev", "stdio,id=out", "-semihosting-config", "enable=on,chardev=out"),
        *("-icount", "shift=0", "-kernel", program),
        stdin=subprocess.DEVNULL,
    )
    code, data, zeros = output_of("arm-none-eabi-size", network).splitlines()[1].split()[:3]
    assert (int(data), int(zeros)) == (0, 0)
    return Counts(*(int(number, 16) for number in printed.split()), int(code))
