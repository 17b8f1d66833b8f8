"""One compiler for kernels and cells. It knows neither PyTorch nor any device.

`frontend` turns Python into the `ir`, `derivatives` and `passes` turn IR into IR, and the printers
turn it into text. `interpreter` defines what it all means.
"""
