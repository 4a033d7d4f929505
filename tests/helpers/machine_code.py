"""Reads a compiled kernel's machine code, for NVIDIA GPUs."""

import re
import subprocess
import tempfile

import triton


def disassembled(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def loop_spills(listing):
    """Counts the loads and stores of spilled registers that lie between a label and a later branch back to it."""
    labels, spills, in_loops = {}, [], set()
    for number, line in enumerate(listing.splitlines()):
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = number
        elif re.search(r"\b(LDL|STL)\b", line):
            spills.append(number)
        elif (branch := re.search(r"\bBRA\b.*`\((\.L_x_\d+)\)", line)) and branch[1] in labels:
            in_loops.update(spill for spill in spills if spill > labels[branch[1]])
    return len(in_loops)
