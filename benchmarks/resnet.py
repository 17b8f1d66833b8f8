"""A training step of ResNet-18 built from Refluent's layers, beside `torch.nn`'s.

python benchmarks/resnet.py [--device cpu] [--batch 64] [--rounds 15]
"""

import argparse
import contextlib
import functools

import timing
import torch
from torch import nn
from torch.nn import functional as F

import refluent as rf

STAGES = [(64, 64, 1), (64, 64, 1), (64, 128, 2), (128, 128, 1)]
STAGES += [(128, 256, 2), (256, 256, 1), (256, 512, 2), (512, 512, 1)]


def refluent_resnet(layer=rf.Conv):
    def normalized(inputs, outputs, size, stride):
        conv = layer(inputs, outputs, (size, size), stride=stride, padding=size // 2, bias=False)
        return conv, rf.BatchNorm(outputs)

    def block(inputs, outputs, stride):
        main = rf.Chain(
            *normalized(inputs, outputs, 3, stride),
            torch.relu_,
            *normalized(outputs, outputs, 3, 1),
        )
        shortcut = rf.Chain(*normalized(inputs, outputs, 1, stride)) if stride > 1 else rf.Chain()
        return rf.Chain(rf.Parallel(torch.add, main, shortcut), torch.relu_)

    return rf.Chain(
        *normalized(3, 64, 7, 2),
        torch.relu_,
        rf.MaxPool((3, 3), stride=2, padding="same"),
        *(block(*stage) for stage in STAGES),
        rf.GlobalMeanPool(),
        nn.Flatten(),
        rf.Dense(512, 1000),
    )


def torch_normalized(inputs, outputs, size, stride):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


class TorchBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.main = nn.Sequential(
            *torch_normalized(inputs, outputs, 3, stride),
            nn.ReLU(inplace=True),
            *torch_normalized(outputs, outputs, 3, 1),
        )
        shortcut = torch_normalized(inputs, outputs, 1, stride) if stride > 1 else ()
        self.shortcut = nn.Sequential(*shortcut)

    def forward(self, x):
        return torch.relu_(self.main(x) + self.shortcut(x))


def torch_resnet(like):
    """The network that computes the same function as `like`."""
    model = nn.Sequential(
        *torch_normalized(3, 64, 7, 2),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
        *(TorchBlock(*stage) for stage in STAGES),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, 1000),
    )
    with torch.no_grad():
        for mine, theirs in zip(model.parameters(), like.parameters(), strict=True):
            mine.copy_(mirrored(theirs))
    return model


def mirrored(tensor):
    return tensor.flip(2, 3) if tensor.ndim == 4 else tensor


def check_agreement(device):
    ours = refluent_resnet()
    models = rf.f64(rf.to([ours, torch_resnet(ours)], device))
    images = torch.randn(2, 3, 64, 64, dtype=torch.float64, device=device)
    (actual,), (expected,) = (rf.gradient(lambda m: m(images).square().sum(), m) for m in models)
    timing.check_agreement("ResNet-18", map(mirrored, actual.values()), expected.values(), 1e-8)


def training_step(model, images, labels, autocast):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def step():
        optimizer.zero_grad()
        with autocast():
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()

    return step


def compare(device, batch, mixed, rounds):
    layout = torch.channels_last if mixed else torch.contiguous_format
    bfloat16 = functools.partial(torch.autocast, device, torch.bfloat16)
    images = torch.randn(batch, 3, 224, 224, device=device).contiguous(memory_format=layout)
    labels = torch.randint(1000, (batch,), device=device)
    ours = refluent_resnet()
    models = {
        "torch.nn": torch_resnet(ours),
        "Conv": ours,
        "CrossCor": refluent_resnet(rf.CrossCor),
    }
    steps = {
        name: training_step(
            model.to(device, memory_format=layout),
            images,
            labels,
            bfloat16 if mixed else contextlib.nullcontext,
        )
        for name, model in models.items()
    }
    times = timing.milliseconds(steps, device, rounds, batch_ms=60)
    setting = "bfloat16 autocast, channels last" if mixed else "float32"
    ratios = [f"{times[name] / times['torch.nn']:.3f}" for name in ("Conv", "CrossCor")]
    timing.print_row(setting, batch, f"{times['torch.nn']:.2f}", *ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch", type=int, nargs="*", help="default: 64 and 256, or 16 on a CPU")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    on_gpu = options.device != "cpu"
    check_agreement(options.device)
    print(f"ResNet-18, one training step on 224×224 images; {timing.hardware(options.device)}\n")
    timing.print_header("Setting", "Batch", "`torch.nn` (ms)", "With `Conv`", "With `CrossCor`")
    for batch in options.batch or ([64, 256] if on_gpu else [16]):
        for mixed in [False, True] if on_gpu else [False]:
            compare(options.device, batch, mixed, options.rounds)


if __name__ == "__main__":
    main()
