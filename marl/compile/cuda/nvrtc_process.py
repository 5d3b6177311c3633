"""Build CUDA C++ from the standard input with NVRTC: `python nvrtc_process.py ARCHITECTURE OUT`.

NVRTC can crash, so it runs in a process of its own. It needs no GPU and no headers.
"""

import sys
from pathlib import Path

from cuda.bindings import nvrtc

if __name__ == "__main__":
    _, program = nvrtc.nvrtcCreateProgram(sys.stdin.buffer.read(), b"rows.cu", 0, [], [])
    # Without fused multiply-adds, elementwise arithmetic rounds as torch's does.
    options = [f"--gpu-architecture={sys.argv[1]}".encode(), b"--std=c++17", b"--fmad=false", b"-w"]
    if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
        log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
        nvrtc.nvrtcGetProgramLog(program, log)
        sys.exit(log.decode(errors="replace"))
    cubin = b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
    nvrtc.nvrtcGetCUBIN(program, cubin)
    Path(sys.argv[2]).write_bytes(cubin)
