"""Runs the kernel workloads under Warp and under numba-cuda."""

import ctypes
import importlib.util
import inspect
import struct

import torch

IN_WARP = ("lookup", "resample", "wave", "pairs")
_BY_ROWS = ("p2g", "grid_op", "g2p")  # Each row of these kernels' arrays is a vector or a matrix.
# Numba counts no booleans, floors to a float, and takes no arithmetic in a shape.
_FOR_NUMBA = {
    "@simt.jit": "",
    "count(done)": "count(np.int32(done))",
    "= math.floor(place)": "= int(math.floor(place))",
    "TILE * TILE": "256",
}


def _threads(name, arrays):
    return len(arrays[-1]) if name in _BY_ROWS else arrays[-1].numel()


def warp_launcher(device, cubin=None):
    """`launch(name, arrays, gradients=None)`, from the package or from a cubin; or `None`."""
    if cubin and device.type == "cuda":
        return _cubin_launcher(cubin)
    return _package_launcher(device) if importlib.util.find_spec("warp") else None


def warp_step(launch, workload, dy):
    """Forward and backward. Warp needs zeroed gradients, and consumes its copy of the cotangent."""
    inputs = [x.detach() for x in workload.inputs]
    y, seed = torch.zeros_like(dy), torch.empty_like(dy)

    def step():
        launch(workload.name, [*inputs, y])
        gradients = [torch.zeros_like(x) for x in inputs]
        launch(workload.name, [*inputs, y], [*gradients, seed.copy_(dy)])
        return y, *gradients

    return step


def _package_launcher(device):
    import warp as wp

    wp.config.log_level = wp.LOG_WARNING
    import warp_kernels

    wp.init()

    def launch(name, arrays, gradients=None):
        options = {"stream": wp.stream_from_torch(device)} if device.type == "cuda" else {}
        kernel = getattr(warp_kernels, name)

        def wrapped(arguments):
            return [
                wp.from_torch(x, parameter.type.dtype, return_ctype=True)
                if torch.is_tensor(x)
                else x
                for x, parameter in zip(arguments, kernel.adj.args, strict=True)
            ]

        if gradients:
            options |= {"adjoint": True, "adj_inputs": wrapped(gradients)}
        wp.launch(kernel, _threads(name, arrays), wrapped(arrays), device=str(device), **options)

    return launch


def _cubin_launcher(path):
    from cuda.bindings import driver

    def checked(status, *results):
        if int(status):
            raise RuntimeError(f"The CUDA driver refused Warp's cubin: {status!r}")
        return results[0] if results else None

    def describe(x, by_rows):
        """A number, or Warp's `array_t`."""
        if not torch.is_tensor(x):
            return struct.pack("i" if isinstance(x, int) else "f", x)
        x = x.flatten(1)[:, 0] if by_rows and x.ndim > 1 else x
        shape, strides = ([*sizes, 0, 0, 0][:4] for sizes in (x.shape, [4 * s for s in x.stride()]))
        return struct.pack("QQ4i4iHH4x", x.data_ptr(), 0, *shape, *strides, x.ndim, 0)

    torch.zeros(1, device="cuda")
    module = checked(*driver.cuModuleLoad(path.encode()))

    def launch(name, arrays, gradients=None):
        entry = f"{name}_cuda_kernel_{'backward' if gradients else 'forward'}"
        function = checked(*driver.cuModuleGetFunction(module, entry.encode()))
        n, packed = _threads(name, arrays), []
        packed.append(struct.pack("I4xQQ", n, n, 1))
        packed += [describe(x, name in _BY_ROWS) for x in arrays + (gradients or [])]
        pointers = (ctypes.c_char_p * len(packed))(*packed)
        stream = torch.cuda.current_stream().cuda_stream
        shape = (-(-n // 256), 1, 1, 256, 1, 1)
        checked(*driver.cuLaunchKernel(function, *shape, 0, stream, ctypes.addressof(pointers), 0))

    return launch


def numba_launch(kernel, grid, block, arguments):
    """Launches the same source under numba-cuda, on arrays that are wrapped once beforehand."""
    import numpy as np

    vars(np).setdefault("row_stack", np.vstack)  # numba-cuda still looks for it in NumPy 2.5.
    from numba import cuda

    source, names = inspect.getsource(kernel), {**kernel.__globals__, "simt": cuda, "np": np}
    for ours, theirs in _FOR_NUMBA.items():
        source = source.replace(ours, theirs)
    exec(source, names)
    jitted = cuda.jit(names[kernel.__name__])
    arrays = [
        cuda.as_cuda_array(x.detach(), sync=False) if torch.is_tensor(x) else x for x in arguments
    ]
    return lambda: jitted[grid, block](*arrays)
