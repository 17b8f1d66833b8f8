"""The kernel workloads in NVIDIA Warp. `composite` is missing, because Warp's gradient is wrong.

`python benchmarks/warp_kernels.py FOLDER` compiles them for sm_90, which needs no GPU.
"""

import sys

import warp as wp

Vector, Matrix, Volume = wp.array(dtype=float), wp.array2d(dtype=float), wp.array3d(dtype=float)


@wp.kernel
def lookup(x: Vector, table: Vector, y: Vector):
    i = wp.tid()
    u = x[i] * 31.0
    k = int(wp.floor(u))
    f = u % 1.0
    y[i] = table[k] * (1.0 - f) + table[k + 1] * f


@wp.kernel
def resample(v: Volume, p: Matrix, y: Vector):
    i = wp.tid()
    pa, pb, pc = p[0, i], p[1, i], p[2, i]
    a, b, c = int(wp.floor(pa)), int(wp.floor(pb)), int(wp.floor(pc))
    fa, fb, fc = pa % 1.0, pb % 1.0, pc % 1.0
    v00 = v[a, b, c] * (1.0 - fc) + v[a, b, c + 1] * fc
    v01 = v[a, b + 1, c] * (1.0 - fc) + v[a, b + 1, c + 1] * fc
    v10 = v[a + 1, b, c] * (1.0 - fc) + v[a + 1, b, c + 1] * fc
    v11 = v[a + 1, b + 1, c] * (1.0 - fc) + v[a + 1, b + 1, c + 1] * fc
    y[i] = (v00 * (1.0 - fb) + v01 * fb) * (1.0 - fa) + (v10 * (1.0 - fb) + v11 * fb) * fa


@wp.kernel
def wave(u: Volume, c: Volume, y: Volume):
    t = wp.tid()
    i, j, k = t // 65536, t // 256 % 256, t % 256
    if i > 0 and j > 0 and k > 0 and i < u.shape[0] - 1 and j < 255 and k < 255:
        around = u[i - 1, j, k] + u[i + 1, j, k] + u[i, j - 1, k] + u[i, j + 1, k]
        around += u[i, j, k - 1] + u[i, j, k + 1]
        y[i, j, k] = u[i, j, k] + c[i, j, k] * c[i, j, k] * (around - 6.0 * u[i, j, k])


@wp.kernel
def pairs(p: Matrix, y: Vector):
    i = wp.tid()
    a, b, c = p[0, i], p[1, i], p[2, i]
    total = float(0.0)  # noqa: UP018 (Warp's way to declare a variable)
    for j in range(p.shape[1]):
        da, db, dc = a - p[0, j], b - p[1, j], c - p[2, j]
        total += 1.0 / wp.sqrt(da * da + db * db + dc * dc + 0.01)
    y[i] = total


if __name__ == "__main__":
    wp.init()
    options = {"arch": 90, "module_dir": sys.argv[1], "use_ptx": False, "strip_hash": True}
    print(wp.compile_aot_module(lookup.module, **options))
