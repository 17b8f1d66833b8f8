"""Counter-based random numbers."""

import scipy.stats
import torch
from support.language import in_kernel

from refluent import simt


def test_bits_are_the_published_philox_vectors(device):
    """The known answers that come with the Random123 library, for Philox4x32-10."""
    rows = [
        (0, 0, 0),
        (2**64 - 1,) * 3,
        (0x299F31D0_A4093822, 0x85A308D3_243F6A88, 0x03707344_13198A2E),
    ]
    columns = torch.tensor(rows, dtype=torch.uint64).to(device).unbind(1)
    assert in_kernel(simt.random.bits, columns, 4, torch.int64).tolist() == [
        [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8],
        [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ]


def test_distributions(device):
    def draws(i):
        random = simt.random
        return random.uniform(7, i), random.normal(7, i), random.integer(6, 7, i, draw=1)

    found = in_kernel(draws, [torch.arange(20_000, device=device)], 3, torch.float32).cpu().T
    assert scipy.stats.kstest(found[0], "uniform").pvalue > 0.01
    assert scipy.stats.kstest(found[1], "norm").pvalue > 0.01
    assert scipy.stats.chisquare(found[2].long().bincount(minlength=6)).pvalue > 0.01
    assert (found.corrcoef() - torch.eye(3)).abs().max() < 0.03


def test_the_reverse_pass_draws_the_same_numbers(device):
    @simt.jit
    def dropout(x, seed, y):
        i = simt.grid(1)
        y[i] = x[i] * 2 if simt.random.uniform(seed, i) < 0.5 else 0

    x, y = torch.ones(256, device=device, requires_grad=True), torch.empty(256, device=device)
    dropout.forall(256)(x, 3, y)
    y.sum().backward()
    assert torch.equal(x.grad, y)
    assert 100 < y.count_nonzero() < 156
