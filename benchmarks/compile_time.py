"""How long a first launch with its gradient takes, from an empty cache and from a full one.

python benchmarks/compile_time.py [LINES ...]

Each launch is in a new process, after PyTorch's own first backward pass. The figure from the cache
is the median of three.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from timing import hardware, print_header, print_row

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

PROGRAM = """
import math, time, torch
from refluent import simt

@simt.jit
def kernel(x, y):
    i = simt.grid(1)
    if i >= x.size:
        return
    a, b = x[i], 0.5
{body}
    y[i] = a + b

x = torch.rand(1000, device="{device}", requires_grad=True)
y = torch.empty_like(x)
(x * x).backward(x.detach())
start = time.perf_counter()
kernel.forall(1000)(x, y)
y.backward(x.detach())
simt.synchronize()
print(time.perf_counter() - start)
"""

FIVE_LINES = """
    a = math.sin(a) * 0.9 + b * x[(i + {k}) % x.size]
    if a > 0.{k}:
        b = b * 0.5 + a * a * 0.1
    else:
        b -= 0.{k} * a"""


def first_launches(lines):
    body = "".join(FIVE_LINES.format(k=k + 1) for k in range(lines // 5 - 1))
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "program.py")
        script.write_text(PROGRAM.format(body=body, device=DEVICE))
        environment = os.environ | {"REFLUENT_CACHE_DIR": f"{folder}/cache"}
        command = [sys.executable, script]
        first, *later = (float(subprocess.check_output(command, env=environment)) for _ in range(4))
        return first, statistics.median(later)


if __name__ == "__main__":
    print(hardware(DEVICE))
    print_header("Lines", "Empty cache, s", "From the cache, s")
    for lines in map(int, sys.argv[1:] or (10, 200, 2000)):
        print_row(lines, *first_launches(lines))
