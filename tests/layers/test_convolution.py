import random

import pytest
import torch
from support.convolutions import padding_pairs, random_options, randomized, spans, with_scipy
from torch import nn
from torch.testing import assert_close

import refluent as rf


def weight_of(layer):
    return next(layer.parameters())


@pytest.mark.filterwarnings("ignore:rf.gpu found no GPU")
def test_a_nested_convolution_means_the_same_after_moving():
    conv = rf.Conv(1, 1, (2,), init=lambda kernel: torch.tensor([[[1.0, 10.0]]]))
    nest = {"model": rf.Chain(rf.Chain(conv)), "x": torch.tensor([[[1.0, 2.0, 3.0, 4.0]]])}
    moved = rf.gpu(nest)
    back = rf.cpu(moved)
    assert moved["x"].is_cuda == torch.cuda.is_available()
    for each in (nest, moved, back):
        assert each["model"](each["x"]).tolist() == [[[12, 23, 34]]]
        assert each["model"][0][0].kernel.tolist() == [[[1, 10]]]
    assert torch.equal(back["model"][0][0].kernel.view(torch.int32), conv.kernel.view(torch.int32))


@pytest.mark.parametrize("layer_type", [rf.Conv, rf.CrossCor])
def test_random_geometries_agree_with_scipy(layer_type, device):
    rng = random.Random(0)
    for _ in range(60):
        options = random_options(rng)
        layer = randomized(layer_type(**options, device=device, dtype=torch.float64))
        sizes = [span + rng.randint(0, 4) for span in spans(options)]
        x = torch.randn(2, options["in_channels"], *sizes, device=device, dtype=torch.float64)
        expected = with_scipy(x, weight_of(layer), layer.bias, options, flip=layer_type is rf.Conv)
        assert_close(layer(x).cpu(), expected, msg=str(layer))
        assert_close(layer(x[0]).cpu(), expected[0], msg=str(layer))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_the_transpose_is_the_adjoint(device, dtype):
    rng = random.Random(1)
    for _ in range(120):
        options = random_options(rng)
        conv = randomized(rf.Conv(**options, bias=False, device=device, dtype=torch.float64))
        axes = list(zip(spans(options), options["stride"], padding_pairs(options), strict=True))
        if options["padding"] == "same":
            sizes, extra = [stride * rng.randint(1, 3) for _, stride, _ in axes], 0
        else:
            sizes = [max(1, span - sum(pair)) + rng.randint(0, 4) for span, _, pair in axes]
            extra = [(n + sum(p) - span) % s for n, (span, s, p) in zip(sizes, axes, strict=True)]
        x = torch.randn(2, conv.in_channels, *sizes, device=device, dtype=torch.float64)
        y = conv(x.requires_grad_())
        cotangent = torch.randn_like(y, requires_grad=True)
        (adjoint,) = torch.autograd.grad(y, x, cotangent, create_graph=True)
        expected = torch.autograd.grad(adjoint, (cotangent, conv.kernel), x)

        swapped = {"in_channels": conv.out_channels, "out_channels": conv.in_channels}
        transpose = rf.ConvTranspose(**options | swapped, output_padding=extra, device=device)
        bias = torch.randn(conv.in_channels, device=device).double()
        transpose.to(dtype).load_state_dict({"kernel": conv.kernel, "bias": bias})
        given = cotangent.detach().to(dtype).requires_grad_()
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            result = transpose(given)
            actual = torch.autograd.grad(result, (given, transpose.kernel), x.to(dtype))
        tolerance = 1e-10 if dtype == torch.float64 else 2e-4
        assert_close(
            (result, *actual),
            (adjoint + bias.view(-1, *[1] * len(sizes)), *expected),
            rtol=tolerance,
            atol=tolerance,
            check_dtype=False,
            msg=str(transpose),
        )


def test_same_puts_the_odd_cell_first_for_conv_and_last_for_crosscor():
    x, taps = torch.tensor([[1.0, 2.0, 3.0, 4.0]]), torch.tensor([[[1.0, 10.0]]])
    conv = rf.Conv(1, 1, (2,), padding="same", init=lambda _: taps)
    correlation = rf.CrossCor(1, 1, (2,), padding="same", init=lambda _: taps.flip(2))
    assert conv(x).tolist() == [[1, 12, 23, 34]]
    assert correlation(x).tolist() == [[12, 23, 34, 40]]


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_crosscor_is_torchs_convolution(mode):
    options = {"stride": 2, "padding": (1, 2), "groups": 2, "padding_mode": mode}
    theirs, ours = nn.Conv2d(4, 6, (3, 2), **options), rf.CrossCor(4, 6, (3, 2), **options)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 4, 7, 6)
    assert torch.equal(ours(x), theirs(x))


@pytest.mark.parametrize("strict", [True, False])
def test_a_cross_correlation_checkpoint_cannot_load_mirrored(strict):
    model = rf.Chain(rf.Conv(1, 1, (3,)))
    with pytest.raises(RuntimeError, match=r"'0\.weight'.*rf\.CrossCor"):
        model.load_state_dict(nn.Sequential(nn.Conv1d(1, 1, 3)).state_dict(), strict=strict)
    with pytest.raises(RuntimeError, match=r"'kernel'.*rf\.Conv"):
        rf.CrossCor(1, 1, (3,)).load_state_dict(model[0].state_dict(), strict=strict)
    assert model[0].bias.item() == 0


def test_symmetric_padding_does_not_copy_the_input():
    x, saved = torch.randn(1, 2, 5, 5), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()), id):
        rf.Conv(2, 2, (3, 3), padding="same", stride=2)(x)
    assert x.data_ptr() in saved


@pytest.mark.parametrize("layer_type", [rf.Conv, rf.CrossCor, rf.ConvTranspose])
@pytest.mark.parametrize("size", [3, 4])
def test_channels_last_stays_channels_last(layer_type, size, device):
    layer = layer_type(4, 8, (size, size), stride=2, padding="same", device=device)
    x = torch.randn(2, 4, 6, 6, device=device).contiguous(memory_format=torch.channels_last)
    assert layer(x).is_contiguous(memory_format=torch.channels_last)
    moved = rf.to(layer.to(memory_format=torch.channels_last), device)
    assert weight_of(moved).is_contiguous(memory_format=torch.channels_last)


def test_an_empty_batch_passes_through():
    assert rf.Conv(2, 3, (2,), padding="same")(torch.ones(0, 2, 5)).shape == (0, 3, 5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rf.Conv(1, 1, 3), r"Conv .*ambiguous.*\(3,\).*\(3, 3\)"),
        (lambda: rf.Conv(1, 1, (1, 1, 1, 1)), "1 to 3 spatial axes"),
        (lambda: rf.Conv(1, 1, (0,)), "kernel_size to be at least 1, got 0"),
        (lambda: rf.Conv(1, 1, (3,), stride=1.5), "int for stride, got 1.5"),
        (lambda: rf.Conv(1, 1, (3, 3), stride=(1, 1, 1)), "each of its 2 spatial axes"),
        (lambda: rf.Conv(1, 1, (3,), padding=(1, 0)), r"\(\(1, 0\),\)"),
        (lambda: rf.Conv(1, 1, (3,), padding=((1, 0, 1),)), r"\(before, after\) pair"),
        (lambda: rf.Conv(1, 1, (3,), padding=-1), "padding to be at least 0"),
        (lambda: rf.Conv(1, 1, (3,), padding="full"), "'valid', 'same' or numbers"),
        (lambda: rf.Conv(1, 1, (3,), 2), "function for activation, got int"),
        (lambda: rf.Conv(1, 1, (3,), padding_mode="wrap"), "padding_mode among"),
        (lambda: rf.CrossCor(4, 6, (3,), groups=4), "CrossCor expected groups to divide"),
        (lambda: rf.ConvTranspose(1, 1, (3,), stride=2, output_padding=2), "output_padding below"),
        (
            lambda: rf.ConvTranspose(1, 1, (3,), stride=2, padding="same", output_padding=1),
            "takes no output_padding",
        ),
    ],
)
def test_impossible_geometries_are_refused(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(2, 8, 8, 3), r"Conv\(3, 4, \(3, 3\)\).*\(N, 3, H, W\).*\(2, 8, 8, 3\)"),
        (torch.ones(3, 8), r"\(N, 3, H, W\).*\(3, 8\)"),
        (torch.ones(1, 3, 2, 8), r"at least \(3, 3\), got shape \(1, 3, 2, 8\)"),
        (torch.ones(1, 3, 8, 8).half(), "holds torch.float32, but its input is torch.float16"),
        (torch.ones(1, 3, 8, 8, device="meta"), "is on cpu, but its input is on meta"),
    ],
)
def test_wrong_inputs_are_named(x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rf.Conv(3, 4, (3, 3))(x)


def test_a_transpose_refuses_exactly_the_inputs_that_it_would_crop_away():
    for stride in (1, 2, 3):
        layer = rf.ConvTranspose(1, 1, (2,), stride=stride, padding=((3, 2),))
        for n in range(1, 7):
            size = (n - 1) * stride + 2 - 5
            if size > 0:
                assert layer(torch.ones(1, 1, n)).shape == (1, 1, size)
            else:
                with pytest.raises(ValueError, match=r"ConvTranspose.*at least"):
                    layer(torch.ones(1, 1, n))


@pytest.mark.parametrize(
    ("layer", "name", "message"),
    [
        (rf.Conv, "weight", "mirror image"),
        (rf.CrossCor, "kernel", "mirror image"),
        (rf.Conv, "stride", "cannot change its stride"),
    ],
)
def test_an_assignment_that_would_have_no_effect_is_refused(layer, name, message):
    with pytest.raises(AttributeError, match=message):
        setattr(layer(1, 1, (3,)), name, nn.Parameter(torch.ones(1, 1, 3)))


@pytest.mark.parametrize(
    ("options", "shape", "message"),
    [
        ({}, (2, 8, 8, 3), "movedim"),
        ({}, (2, 3, 8, 8, 8), "length of kernel_size"),
        ({}, (2, 3, 2, 8), "at least"),
        ({"padding": 2, "padding_mode": "reflect"}, (2, 3, 2, 8), r"at least \(3, 3\)"),
    ],
)
def test_a_wrong_input_is_explained(options, shape, message, device):
    with pytest.raises(ValueError, match=message):
        rf.Conv(3, 4, (3, 3), device=device, **options)(torch.ones(shape, device=device))
