"""Running a plain Python function both as itself and inside a kernel."""

import itertools
import linecache

import torch

from refluent import simt


@simt.jit
def _apply(function, columns, out):
    i = simt.grid(1)
    arguments = ()
    for column in columns:
        arguments += (column[i],)
    out[i] = function(*arguments)


def in_kernel(function, columns, width, dtype=torch.float64):
    """`function` of each row of `columns`, as a tensor of shape `(rows, width)`."""
    out = torch.zeros(len(columns[0]), width, dtype=dtype, device=columns[0].device)
    _apply.forall(len(out))(function, tuple(columns), out)
    return out


def _column(values, device):
    return torch.tensor(values, dtype=torch.float64 if float in map(type, values) else None).to(
        device
    )


def assert_as_python(function, *values, device, dtype=torch.float64):
    """Checks that a kernel gets Python's results, for every combination of `values`."""
    rows = list(itertools.product(*values))
    expected = torch.tensor([function(*row) for row in rows], dtype=dtype)
    columns = [_column(column, device) for column in zip(*rows, strict=True)]
    found = in_kernel(function, columns, expected.shape[1], dtype)
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-12, atol=1e-14, equal_nan=True)


def define(source, name="kernel", **namespace):
    """The function `name` of `source`, registered as a notebook registers a cell."""
    file = f"<cell {hash(source):x}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    namespace = {"simt": simt, "__name__": "__cell__", **namespace}
    exec(compile(source, file, "exec"), namespace)
    return namespace[name]
