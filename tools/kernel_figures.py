"""Prints tables of docs/performance.md: what nvcc made of the hot kernels, beside the prototypes that were timed.

    python3 tools/kernel_figures.py [build]

It needs cuobjdump and nvdisasm, from the CUDA toolkit or from conda-forge (cuda-cuobjdump, cuda-nvdisasm), and c++filt.
It fails if a kernel spills past its limit, or has fewer blocks per SM or a far longer main loop than its prototype.
"""

from __future__ import annotations

import math
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

SHARED_KIB_OF_SM = {86: 100, 90: 228}
THREADS_OF_SM = {86: 1536, 90: 2048}
MOST_LOOP_RATIO = 1.15


class Kernel(NamedTuple):
    label: str
    function: str  # the start of its demangled name, without spaces or namespaces
    threads: int
    shared_kib: float  # given at the launch, so the compiled code does not have it
    prototype_registers: tuple[int, int]  # on sm_86 and sm_90
    prototype_loop: tuple[int, int]
    prototype_shared_kib: float | None = None  # if it differs


class Function(NamedTuple):
    path: Path
    symbol: str
    name: str
    architecture: int
    registers: int
    spilled_bytes: int


FORWARD = "attend_kernel<QueryTiling<HeadKind<"
DQ = "query_gradient_kernel<QueryTiling<HeadKind<"
DKV = "key_gradient_kernel<KeyTiling<HeadKind<"
COLUMNS = "requantize_columns_kernel<Nf4Format,Half,"
STRIP = "strip_kernel<{},{}>"
THIN = "ThinReader<1,1,false>"
NO_RESULT = "NoReader<false,false,{}>"
NORM = STRIP.format("FoldedNormBackward", "ThinReader<1,{},false>")
PREPARE = "prepare_input_kernel<InputShape<false,{},(Direction){},false>>"
GROUPED = "grouped_plain_kernel<RowPerColumn<{}u>,true>"
KERNELS = [
    Kernel("attention forward, 64", FORWARD + "64,false,false>", 128, 32, (219, 224), (849, 849)),
    Kernel("attention forward, 128", FORWARD + "128,false,false>,16", 128, 32, (168, 167), (383, 385)),
    Kernel("attention forward, 128, roomy", FORWARD + "128,false,false>,32", 128, 96, (254, 255), (1121, 1134)),
    Kernel("attention forward, 256", FORWARD + "256,false,false>", 128, 64, (255, 254), (559, 563)),
    Kernel("attention dQ, 64", DQ + "64,false,false>", 128, 40, (239, 242), (444, 448)),
    Kernel("attention dQ, 128", DQ + "128,false,false>,16", 128, 48, (212, 215), (345, 347)),
    Kernel("attention dQ, 128, roomy", DQ + "128,false,false>,32", 128, 96, (254, 255), (610, 615)),
    Kernel("attention dQ, 256", DQ + "256,false,false>", 128, 96, (224, 226), (328, 332)),
    Kernel("attention dK and dV, 64", DKV + "64,false,false>", 256, 98, (226, 226), (1140, 1145)),
    Kernel("attention dK and dV, 128", DKV + "128,false,false>", 256, 81, (254, 255), (821, 831)),
    Kernel("attention dK and dV, 256", DKV + "256,false,false>", 256, 80.125, (255, 255), (466, 471)),
    Kernel(
        "NF4 to int8, forward", "requantize_rows_kernel<Nf4Format,Half,(Output)1>", 256, 32.125, (48, 59), (427, 415)
    ),
    Kernel("NF4 to int8, backward", COLUMNS + "(Output)1,8>", 256, 68.25, (124, 126), (1483, 1472)),
    Kernel("residual add", STRIP.format("AddResidual", THIN), 256, 60.8, (80, 96), (338, 327), 63.3),
    Kernel("RoPE", STRIP.format("RopeForward", THIN), 256, 60.8, (82, 93), (319, 311), 55.3),
    Kernel("measuring rows", STRIP.format("Measure", NO_RESULT.format(6)), 256, 16.5, (32, 34), (78, 75), 20.8),
    Kernel("gate", STRIP.format("Gate<false,true>", "ThinReader<2,1,false>"), 256, 87.3, (117, 124), (469, 466), 89.8),
    Kernel("gate, backward", STRIP.format("GateBackward<false,false>", THIN), 256, 84.5, (128, 128), (601, 591), 87.5),
    Kernel("epilogue, backward", STRIP.format("ApplyBackward", THIN), 256, 68.5, (91, 109), (221, 193), 71.5),
    Kernel("norm of gate and up, backward", NORM.format(2), 256, 86, (128, 128), (473, 460), 93),
    Kernel("norm of q, k and v, backward", NORM.format(3), 256, 87.5, (167, 187), (478, 453), 94.5),
    Kernel("RoPE, backward", STRIP.format("RopeBackward", NO_RESULT.format(4)), 256, 48.5, (71, 94), (308, 307), 44.8),
    Kernel("input, 1 projection", PREPARE.format(1, 0), 256, 65.9, (102, 112), (279, 281), 64.9),
    Kernel("input, 2 projections", PREPARE.format(2, 0), 256, 65.9, (126, 127), (286, 292), 64.9),
    Kernel("input, 3 projections", PREPARE.format(3, 0), 256, 73.9, (128, 128), (308, 317), 72.9),
    Kernel("input, backward", PREPARE.format(1, 1), 256, 67.4, (126, 127), (258, 261), 67.2),
    Kernel("experts in 4 bits", "grouped_4_bit_kernel<(Direction)0>", 128, 48.5, (255, 250), (1614, 1607), 44.4),
    Kernel(
        "experts in 4 bits, backward", "grouped_4_bit_kernel<(Direction)1>", 128, 48.5, (255, 251), (1724, 1711), 44.4
    ),
    Kernel("experts in int8", GROUPED.format(4), 128, 48, (216, 212), (426, 434)),
    Kernel("experts in int8, roomy", GROUPED.format(8), 128, 96, (221, 221), (816, 823)),
    Kernel("delta rule, factors", "factors_kernel", 128, 42.8, (128, 128), (2567, 2533)),
    Kernel("delta rule, scan", "scan_forward_kernel", 128, 94.5, (252, 255), (939, 944), 94),
    Kernel("delta rule, scan backward", "scan_backward_kernel", 128, 94.5, (245, 247), (943, 962), 94),
    Kernel("delta rule, gradients", "chunk_gradients_kernel", 256, 98, (255, 255), (1939, 2051), 97.9),
]
# The kernels that may spill, with their most bytes on any architecture.
ALLOWED_SPILLS = [
    ("attention forward, 128", FORWARD + "128,false,false>,16", 8),
    ("attention forward, 128, roomy", FORWARD + "128,false,false>,32", 16),
    ("attention forward, 128, capped", FORWARD + "128,false,true>", 8),
    ("attention forward, 256, capped", FORWARD + "256,false,true>", 8),
    ("attention forward, 512", "attend_kernel<QueryTiling<WideHead", 24),
    ("attention dQ, 128, roomy", DQ + "128,false,false>,32", 8),
    ("attention dK and dV, 128", DKV + "128,false,false>", 8),
    ("attention dK and dV, 256, fp16", DKV + "256,true,", 80),
    ("delta rule, gradients", "chunk_gradients_kernel", 24),
]


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def main_loop_length(sass: str) -> int:
    """Counts the instructions within loops that use the tensor cores and have a barrier. Where a kernel has no such
    loop, it takes those with either trait, or any loop, or all of the kernel."""
    code = [(int(address, 16), text) for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)]
    # What follows the last way out is for diverged warps, and jumps back without being a loop.
    last_exit = max(address for address, text in code if "EXIT" in text)
    end = 1 + min(address for address, text in code if address >= last_exit and re.match("EXIT|BRA 0x", text))
    jumps = [(int(to[1], 16), address) for address, text in code if (to := re.search(r"BRA\b.*0x(\w+)", text))]
    loops = [range(first, last + 1) for first, last in jumps if first < last < end]
    for opcode in ("MMA", "BAR"):
        loops = [loop for loop in loops if any(opcode in text for address, text in code if address in loop)] or loops
    return sum(any(address in loop for loop in loops or [range(end)]) for address, _ in code)


def functions_in(path: Path) -> Iterator[Function]:
    pieces = re.split(r"arch = sm_(\d+)", output_of("cuobjdump", "-res-usage", path))
    for architecture, usage in zip(pieces[1::2], pieces[2::2]):
        for symbol, registers, stack in re.findall(r"Function (\w+):\s+REG:(\d+) STACK:(\d+)", usage):
            name = re.sub(r"^void |\(anonymous namespace\)::|\w+::|\s", "", output_of("c++filt", symbol))
            yield Function(path, symbol, name, int(architecture), int(registers), int(stack))


def blocks_per_sm(kernel: Kernel, shared_kib: float, registers: int, architecture: int) -> int:
    # Each quarter of an SM has 512 registers a lane, given out in eights. The driver keeps 1 KiB for each block.
    threads = min(4 * 32 * (64 // math.ceil(registers / 8)), THREADS_OF_SM[architecture])
    return min(threads // kernel.threads, int(SHARED_KIB_OF_SM[architecture] // (shared_kib + 1)))


def print_figures(functions: list[Function]) -> Iterator[str]:
    """Yields what is past its limit."""
    print("| Kernel | sm | Threads | Shared KiB | Registers | Blocks per SM | Main loop |\n" + "|---" * 7 + "|")
    for kernel in KERNELS:
        for architecture, registers, loop in zip(SHARED_KIB_OF_SM, kernel.prototype_registers, kernel.prototype_loop):
            (own,) = (f for f in functions if f.name.startswith(kernel.function) and f.architecture == architecture)
            sass = output_of("cuobjdump", "-sass", "-arch", f"sm_{architecture}", "-fun", own.symbol, own.path)
            own_loop = main_loop_length(sass)
            shared_kib = kernel.prototype_shared_kib or kernel.shared_kib
            own_blocks = blocks_per_sm(kernel, kernel.shared_kib, own.registers, architecture)
            blocks = blocks_per_sm(kernel, shared_kib, registers, architecture)
            print(
                f"| {kernel.label} | {architecture} | {kernel.threads} | {kernel.shared_kib:.0f} ({shared_kib:.0f}) "
                f"| {own.registers} ({registers}) | {own_blocks} ({blocks}) | {own_loop} ({loop}) |"
            )
            if own_loop > MOST_LOOP_RATIO * loop or own_blocks < blocks:
                yield f"{kernel.label} falls behind its prototype on sm_{architecture}"


def print_spills(functions: list[Function]) -> Iterator[str]:
    """Yields what is past its limit."""
    print("| Kernel | Bytes spilled | Allowed |\n|---|---|---|")
    for label, start, most in ALLOWED_SPILLS:
        found = {(f.architecture, f.spilled_bytes) for f in functions if f.name.startswith(start) and f.spilled_bytes}
        print(f"| {label} | {', '.join(f'{size} on sm_{sm}' for sm, size in sorted(found)) or 'none'} | {most} |")
    for f in functions:
        if f.spilled_bytes > max((most for _, start, most in ALLOWED_SPILLS if f.name.startswith(start)), default=0):
            yield f"{f.name} spills {f.spilled_bytes} bytes on sm_{f.architecture}"


def main() -> None:
    build = Path(sys.argv[1] if len(sys.argv) > 1 else "build")
    objects = build / "CMakeFiles/pptrain_device.dir/kernels/cuda"
    # Going by the sources leaves out the objects of those that are gone.
    sources = sorted((Path(__file__).parents[1] / "kernels/cuda").glob("*.cu"))
    functions = [function for source in sources for function in functions_in(objects / f"{source.name}.o")]
    faults = list(print_figures(functions))
    print()
    faults += print_spills(functions)
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
