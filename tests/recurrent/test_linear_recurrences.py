"""The `scan` and `chunked` schedules, beside the Python loop in float64."""

import math
import random

import pytest
import torch
from support import random_scans
from support.recurrences import assert_all_close, each, like_the_loop, tensors, values_and_gradients
from support.triton_targets import compiling_only
from torch.nn import functional as F

import refluent as rf
from benchmarks import linear_rules, real_cells
from benchmarks.linear_rules import RULES, example, outer, read
from refluent.shaped.chunked.coefficients import ChunkOptions, Coefficients
from refluent.shaped.chunked.recurrence import has_kernels

CHUNKED = {"schedule": "chunked", "returns_output": True, "batch_first": True}


def errors(step, xs, state, device, call=None, **options):
    """Of every result and gradient, beside the loop in float64. Also gives both."""
    found = []
    for schedule, convert in [
        (options.pop("schedule", "chunked"), lambda x: x),
        ("loop", torch.Tensor.double),
    ]:
        given = each(lambda x, f=convert: f(x.detach().to(device)).requires_grad_(), (xs, state))
        layer = rf.Recurrence(step, **CHUNKED | options | {"schedule": schedule})
        found.append(
            [x.detach().double() for x in values_and_gradients(layer(*given, **call or {}), given)]
        )
    sizes = [
        ((a - b).nan_to_num().norm(), b.nan_to_num().norm()) for a, b in zip(*found, strict=True)
    ]
    return [float(error / size.clamp(min=1e-300)) for error, size in sizes], *found


def started(name, *sizes, **options):
    xs, state = example(name, *sizes, **options)
    return RULES[name][0], xs, each(lambda x: 0.3 * torch.rand_like(x), state)


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float64, 1e-12), (torch.float32, 2e-5), (torch.bfloat16, 4e-2), (torch.float16, 2e-2)],
)
def test_published_rules(name, dtype, tolerance, device):
    assert max(errors(*started(name, 2, 75, 3, 20, 40, dtype=dtype), device)[0]) < tolerance


@pytest.mark.parametrize("sizes", [(16, 16), (64, 64), (100, 33), (128, 128), (256, 48), (32, 256)])
@pytest.mark.parametrize("name", ["gated_deltanet", "kda"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sizes_on_tensor_cores(name, sizes, dtype, gpu):
    found = errors(*started(name, 2, 97, 2, *sizes, dtype=dtype), gpu)[0]
    assert max(found) < (2e-5 if dtype == torch.float32 else 1e-2)


def spelt(seed):
    """A random step of the class, in a random spelling, with a maker of its inputs and state."""
    chance = random.Random(seed)
    choose, K, V = chance.choice, chance.choice([5, 8]), chance.choice([3, 8])
    flipped, groups, before = chance.random() < 0.5, choose([1, 1, 2]), chance.random() < 0.3
    decay, updates = (
        choose(["none", "scalar", "keys", "diagonal"]),
        chance.choices(range(4), k=chance.randint(1, 3)),
    )
    reads = [
        read,
        lambda k, S: torch.einsum("bhk,bhkv->bhv", k, S),
        lambda k, S: (k.unsqueeze(-2) @ S).squeeze(-2),
        lambda k, S: (S.mT * k[..., None, :]).mean(-1) * K,
    ]
    outers = [
        outer,
        lambda k, v: torch.einsum("bhv,bhk->bhkv", v, k),
        lambda k, v: k[..., None] @ v[..., None, :],
    ]
    look, write = choose(reads), choose(outers)

    def step(x, S):
        q, k, v, d, beta = x
        k, S = F.normalize(k, dim=-1).repeat_interleave(groups, 1), S.mT if flipped else S
        y = look(q, S)
        if decay == "diagonal":
            S = torch.diag_embed(d) @ S
        elif decay != "none":
            S = S * d[..., None] if decay == "keys" else S / (1 + d[..., :1, None].exp())
        for n, kind in enumerate(updates):
            key, gate = k[:, :, n], beta[:, :, n, None]
            if kind == 0:
                S = S + write(key, v)
            elif kind == 1:
                S = S - write(gate * key, look(key, S) - v)
            elif kind == 2:
                S = (torch.eye(K, device=q.device) - gate[..., None] * outer(key, key)) @ S + write(
                    key, v.tanh()
                )
            else:
                S = torch.addcmul(S, key[..., None], look(q.sin(), S)[..., None, :], value=0.2)
        return F.silu(y if before else look(q, S)) * v, S.mT if flipped else S

    steps = choose([3, 32, 45])
    shapes = [(2, K), (2 // groups, 3, K), (2, V), (2, K), (2, 3)]
    q, k, v, d, beta = (torch.randn(2, steps, *shape) for shape in shapes)
    state = torch.randn(2, 2, *(K, V)[:: -1 if flipped else 1])
    return step, (q, k, v, d.tanh() * (d.abs() > 0.2), beta.sigmoid()), state


@pytest.mark.parametrize("seed", range(16))
def test_random_steps_in_random_spellings(seed, device):
    step, xs, state = spelt(seed)
    if device.type == "cuda":
        assert max(errors(step, xs, state, device, reverse=seed % 3 == 0)[0]) < 1e-4
    else:
        xs, state = each(torch.Tensor.double, (xs, state))
        assert max(errors(step, xs, state, device, reverse=seed % 3 == 0)[0]) < 1e-11


def test_queries_that_share_a_head_and_a_state_with_merged_heads(device):
    def step(x, S):
        q, k, v = x
        S = torch.baddbmm(S, k.flatten(0, 1)[..., None], v.flatten(0, 1)[:, None], beta=0.9)
        return torch.einsum("bhgk,bhkv->bhgv", q, S.view(2, 3, 8, 6)), S

    xs = torch.randn(2, 40, 3, 2, 8), torch.randn(2, 40, 3, 8), torch.randn(2, 40, 3, 6)
    assert max(errors(step, xs, torch.randn(6, 8, 6), device)[0]) < 1e-5


def with_decay(x, S):
    q, k, v, d, beta = x
    S = d.view(*d.shape[:2], -1, 1) * S
    S = S + outer(k, beta[..., None] * (v - read(k, S)))
    return read(q, S), S


DECAYS = {
    "zeros and signs": lambda d: (2.1 * d - 1) * (torch.rand_like(d) > 0.1),
    "above one": lambda d: 1 + 0.05 * d,
    "strong": lambda d: (-5 - 5 * d).exp(),
    "vanishing": lambda d: torch.where(d < 0.5, math.exp(-30), d),
}


@pytest.mark.parametrize("name", ["gated_deltanet", "kda"])
@pytest.mark.parametrize("decay", DECAYS)
def test_any_decay_with_nearly_equal_keys(name, decay, device):
    _, (q, k, v, g, beta), state = started(name, 2, 70, 2, 16)
    k = F.normalize(k[:, :1] + 0.01 * k, dim=-1)
    assert (
        max(
            errors(with_decay, (q, k, v, DECAYS[decay](torch.rand_like(g)), beta), state, device)[0]
        )
        < 5e-5
    )


@pytest.mark.parametrize("name", ["scalar_decay", "gla", "gated_deltanet", "kda"])
@pytest.mark.parametrize("strength", [1.5, 5, 10])
def test_the_gates_gradient_does_not_cancel_in_half_precision(name, strength, device):
    step, xs, state = started(name, 2, 70, 2, 16, dtype=torch.bfloat16)
    xs = *xs[:3], xs[3] - strength, *xs[4:]
    assert max(errors(step, xs, state, device)[0]) < 2e-2


def test_float16_does_not_overflow(device):
    step, (q, k, v, g), state = started("scalar_decay", 1, 64, 2, 16, dtype=torch.float16)
    ys, last = rf.Recurrence(step, **CHUNKED)(
        each(lambda x: x.to(device), (q / 1000, k, v, g)), 1e6 * state.to(device)
    )
    assert ys.isfinite().all() and ys.abs().max() > 10 and last.isfinite().all()


def from_none(name):
    def step(x, S):
        return RULES[name][0](x, x[0].new_zeros(len(x[0]), 2, 16, 16) if S is None else S)

    return step


@pytest.mark.parametrize("name", ["gla", "gated_deltanet", "rwkv7"])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_nan_stays_within_its_episode_and_its_row(name, reverse, device):
    _, xs, state = started(name, 3, 70, 2, 16)
    resets = torch.zeros(3, 70, dtype=torch.bool)
    resets[0, [10, 50]] = resets[2, 33] = True
    call = {"lengths": torch.tensor([70, 41, 60]), "resets": resets}
    assert max(errors(from_none(name), xs, state, device, call, reverse=reverse)[0]) < 1e-5
    with torch.no_grad():
        xs[2][0, 40, 0, 3] = xs[1][1, 41:] = math.nan
    sizes, found, expected = errors(from_none(name), xs, state, device, call, reverse=reverse)
    assert max(sizes) < 1e-5 and torch.equal(found[0].isnan(), expected[0].isnan())
    assert not any((x.isnan() & ~y.isnan()).any() for x, y in zip(found, expected, strict=True))


def test_second_derivatives_and_a_second_backward_pass(device):
    step, xs, state = started("gated_deltanet", 1, 40, 2, 16, device=device)
    found = []
    for schedule in ("chunked", "loop"):
        loss = rf.Recurrence(step, **CHUNKED | {"schedule": schedule})(xs, state)[0].square().sum()
        twice = [torch.autograd.grad(loss, xs, retain_graph=True) for _ in range(2)]
        found.append(
            [
                *tensors(twice),
                *values_and_gradients(torch.autograd.grad(loss, xs, create_graph=True), xs),
            ]
        )
    assert_all_close(*found, 1e-4)


def test_the_layer_picks_chunked_for_long_sequences_and_keeps_it_compiled(device):
    if device.type == "cuda" and not has_kernels(device, torch.float32):
        pytest.skip("this GPU has no chunked kernels")
    step, xs, state = started("kda", 2, 64, 2, 16, device=device)
    layer = rf.Recurrence(step, returns_output=True, batch_first=True, strict=True)
    assert layer.explain(xs, state).schedule == "chunked"
    assert layer.explain(each(lambda x: x[:, :4], xs), state).schedule != "chunked"
    found = [
        values_and_gradients(f(xs, state), xs)
        for f in (torch.compile(layer, fullgraph=True), layer)
    ]
    assert_all_close(*found, 1e-5)


@pytest.mark.parametrize(
    ("schedule", "reason", "step"),
    [
        ("chunked", "tanh is not linear", lambda x, S: (read(x, S), (S + outer(x, x)).tanh())),
        ("chunked", "by itself", lambda x, S: (read(x, S), S * read(x, S)[..., None])),
        ("chunked", "full matrix", lambda x, S: (read(x, S), S * outer(x, x).exp())),
        ("chunked", "whole of its matrix", lambda x, S: (S * 2, S + outer(x, x))),
        ("scan", "tanh makes", lambda x, S: (read(x, S), (S + outer(x, x)).tanh())),
        ("scan", "more than 16", lambda x, S: (x, S + outer(x, read(x, S)))),
    ],
)
def test_a_step_outside_the_class_is_refused(schedule, reason, step):
    layer = rf.Recurrence(step, returns_output=True, schedule=schedule)
    with pytest.raises(rf.FusionError, match=reason) as caught:
        layer(torch.randn(40, 2, 20), torch.randn(2, 20, 20))
    assert 'test_linear_recurrences.py", line' in str(caught.value) or "16" in reason


@pytest.mark.parametrize("target", [("cuda", 80, 32), ("cuda", 90, 32), ("hip", "gfx942", 64)])
def test_the_kernels_compile(target, monkeypatch):
    pytest.importorskip("triton")
    from refluent.shaped.chunked import launching

    monkeypatch.setattr(launching, "_shared_bytes", lambda device: 64 << 10)
    x, state = torch.zeros(64, 2, 2, 64, dtype=torch.bfloat16), torch.zeros(2, 2, 64, 64)
    given = Coefficients(x, x, x, x, x[..., : 1 if target[1] == 80 else 64].float())
    with compiling_only(*target) as compiled:
        output, _, saved = launching.forward(given, state, ChunkOptions(half=True), True)
        launching.backward(given, state, ChunkOptions(half=True), saved, output, None)
    assert len(compiled) >= 6 and all(x.metadata.shared <= 64 << 10 for x in compiled)
    assert not any("wgmma" in x.asm.get("ptx", "") for x in compiled)


def min_gru(x, h):
    return torch.lerp(torch.zeros_like(x) if h is None else h, x.tanh(), x.sigmoid())


def blocks(x, h):
    """Of order eight, and another at each step."""
    return (0.3 * x[..., 1:].tanh() @ h[..., None]).squeeze(-1) + x[..., 0]


@pytest.mark.parametrize("name", ["lru_complex", "iir_biquad"])
def test_scans_from_real_work(name, device, doubles):
    like_the_loop(*real_cells.CELLS[name]("cpu", torch.float64)[:3], device=device, schedule="scan")


def test_a_scan_of_small_blocks(device, doubles):
    like_the_loop(
        blocks,
        torch.randn(37, 2, 8, 9),
        torch.randn(2, 8),
        device=device,
        schedule="scan",
        reverse=True,
    )


@pytest.mark.parametrize("width", [3, 1100])
def test_a_scan_tiled_for_warps_with_masks(width, doubles, tiled_for_warps):
    masks = {"lengths": torch.tensor([150, 77]), "resets": torch.rand(150, 2) < 0.05}
    like_the_loop(min_gru, torch.randn(150, 2, width), call=masks, schedule="scan")


@pytest.mark.parametrize("seed", [4, 8, 9])
def test_random_scans_tiled_for_warps(seed, doubles, tiled_for_warps):
    random_scans.check(seed)


@pytest.mark.parametrize("seed", range(8))
def test_random_scans_on_a_gpu(seed, doubles, gpu):
    random_scans.check(seed, "cuda")


def check_a_long_scan_of_few_channels(device, schedule):
    xs = tuple(f(3, 300, 2, device=device).requires_grad_() for f in (torch.rand, torch.randn))
    state = torch.randn(3, 2, device=device)
    ours, loop = (
        rf.Recurrence(linear_rules.gated_scan, **CHUNKED | {"schedule": x})
        for x in (schedule, "loop")
    )
    assert ours.explain(xs, state).schedule == "scan"
    assert_all_close(*(values_and_gradients(f(xs, state), xs) for f in (ours, loop)), 1e-5)


def test_a_long_scan_of_few_channels_tiled_for_warps(tiled_for_warps):
    check_a_long_scan_of_few_channels("cpu", "scan")


def test_a_gpu_picks_the_scan_for_a_long_sequence_of_few_channels(gpu):
    check_a_long_scan_of_few_channels("cuda", None)


def test_a_scan_passes_a_nan_and_an_overflow_only_where_the_loop_does(device):
    def step(x, h):
        return linear_rules.gated_scan(x, torch.zeros_like(x[0]) if h is None else h)

    a, b, resets = (
        torch.rand(3, 200, 2),
        torch.randn(3, 200, 2),
        torch.zeros(3, 200, dtype=torch.bool),
    )
    b[0, 20, 0], resets[0, 100], b[1, 20, 1], a[1, 90] = math.nan, True, math.nan, 0
    a[2, :150], b[2, :150] = 1e30, 0
    given = each(lambda x: x.to(device), ((a, b), torch.zeros(3, 2)))
    found = [
        rf.Recurrence(step, **CHUNKED | {"schedule": x})(*given, resets=resets)
        for x in ("scan", "loop")
    ]
    torch.testing.assert_close(*found, equal_nan=True)


def test_poles_near_the_unit_circle(device):
    def resonate(x, state):
        y = x + 2 * 0.9999 * math.cos(0.01) * state[0] - 0.9999**2 * state[1]
        return y, (y, state[0])

    xs, zeros = torch.randn(2, 3000, 1, device=device), torch.zeros(2, 1, device=device)
    ours, theirs = (
        max(errors(resonate, xs, (zeros, zeros), device, schedule=x)[0]) for x in ("scan", "loop")
    )
    assert ours < 3 * theirs
