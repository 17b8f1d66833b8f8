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


Vec3s, Vec4s, Mat33s = (wp.array(dtype=x) for x in (wp.vec3, wp.vec4, wp.mat33))


@wp.func
def spline(x: wp.vec3, n: int):
    g = x * float(n)
    base = wp.vec3(wp.floor(g[0] - 0.5), wp.floor(g[1] - 0.5), wp.floor(g[2] - 0.5))
    f = g - base
    a, b, c = wp.vec3(1.5) - f, f - wp.vec3(1.0), f - wp.vec3(0.5)
    middle = wp.vec3(0.75) - wp.cw_mul(b, b)
    w = wp.matrix_from_rows(0.5 * wp.cw_mul(a, a), middle, 0.5 * wp.cw_mul(c, c))
    return (int(base[0]) * n + int(base[1])) * n + int(base[2]), f, w


@wp.kernel
def p2g(
    n: int, dt: float, x: Vec3s, v: Vec3s, C: Mat33s, Fo: Mat33s, E: Vector, grid: Vec4s, Fn: Mat33s
):
    p, eye, cells = wp.tid(), wp.identity(n=3, dtype=float), float(n)
    first, f, w = spline(x[p], n)
    F = (eye + dt * C[p]) @ Fo[p]
    Fn[p] = F
    J, R = wp.determinant(F), F
    for _ in range(4):
        R = 0.5 * (R + wp.transpose(wp.inverse(R)))
    stress = E[p] * (2.0 * (F - R) @ wp.transpose(F) + J * (J - 1.0) * eye)
    A, own = C[p] - dt * 4.0 * cells * cells * stress, v[p]
    for i in range(3):
        for j in range(3):
            for k in range(3):
                m = own + A @ ((wp.vec3(float(i), float(j), float(k)) - f) / cells)
                weight = w[i, 0] * w[j, 1] * w[k, 2]
                wp.atomic_add(
                    grid, first + (i * n + j) * n + k, weight * wp.vec4(m[0], m[1], m[2], 1.0)
                )


@wp.kernel
def grid_op(n: int, dt: float, grid: Vec4s, out: Vec3s):
    i = wp.tid()
    g = grid[i]
    m = g[3] + 1e-10
    b = g[1] / m - 9.8 * dt
    out[i] = wp.vec3(g[0] / m, wp.where(i // n % n < 3 and b < 0.0, 0.0, b), g[2] / m)


@wp.kernel
def g2p(n: int, dt: float, x: Vec3s, gv: Vec3s, xn: Vec3s, vn: Vec3s, Cn: Mat33s):
    p = wp.tid()
    first, f, w = spline(x[p], n)
    v, C = wp.vec3(0.0), wp.mat33(0.0)
    for i in range(3):
        for j in range(3):
            for k in range(3):
                g = w[i, 0] * w[j, 1] * w[k, 2] * gv[first + (i * n + j) * n + k]
                v = v + g
                C = C + wp.outer(4.0 * float(n) * g, wp.vec3(float(i), float(j), float(k)) - f)
    xn[p] = x[p] + dt * v
    vn[p] = v
    Cn[p] = C


if __name__ == "__main__":
    wp.init()
    options = {"arch": 90, "module_dir": sys.argv[1], "use_ptx": False, "strip_hash": True}
    print(wp.compile_aot_module(lookup.module, **options))
