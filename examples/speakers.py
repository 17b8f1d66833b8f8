"""Tells nine speakers apart from one short utterance each, with a recurrent cell of our own.

The data is the UCI Japanese Vowels set, by M. Kudo, J. Toyama and M. Shimbo: 640 utterances of 7 to
29 frames, each of 12 cepstral coefficients. It comes inside sktime.
"""

import importlib.util
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import refluent as rf


class LayerNormGRU(nn.Module):
    """A GRU with normalised gates and dropout on its update. It is plain PyTorch."""

    def __init__(self, inputs, hidden):
        super().__init__()
        self.gates = nn.Linear(inputs + hidden, 2 * hidden)
        self.norm = nn.LayerNorm(2 * hidden)
        self.candidate = nn.Linear(inputs + hidden, hidden)
        self.dropout = nn.Dropout(0.2)

    def forward(self, x, h):
        if h is None:
            h = x.new_zeros(len(x), self.candidate.out_features)
        reset, update = self.norm(self.gates(torch.cat([x, h], 1))).sigmoid().chunk(2, 1)
        candidate = self.candidate(torch.cat([x, reset * h], 1)).tanh()
        return (1 - update) * h + update * self.dropout(candidate)


class Speakers(nn.Module):
    def __init__(self, hidden=64):
        super().__init__()
        self.listen = rf.Bidirectional(LayerNormGRU(12, hidden), batch_first=True, strict=True)
        self.scores = rf.Dense(2 * hidden, 9)

    def forward(self, frames, lengths):
        ys, _ = self.listen(frames, lengths=lengths)
        return self.scores(ys.sum(1) / lengths[:, None])  # Outputs past a row's end are zero.


def load(split):
    """Padded frames `(utterances, longest, 12)`, their lengths, and the speakers."""
    package = importlib.util.find_spec("sktime")
    if package is None:
        sys.exit("The data comes inside sktime: pip install sktime")
    path = Path(package.origin).parent / f"datasets/data/JapaneseVowels/JapaneseVowels_{split}.ts"
    utterances, speakers = [], []
    for line in path.read_text().split("@data")[1].split():
        *channels, speaker = line.split(":")
        utterances.append(torch.tensor([list(map(float, c.split(","))) for c in channels]).T)
        speakers.append(int(speaker) - 1)
    frames = nn.utils.rnn.pad_sequence(utterances, batch_first=True, padding_value=torch.nan)
    return frames, torch.tensor(list(map(len, utterances))), torch.tensor(speakers)


def loss(model, frames, lengths, speakers):
    noisy = frames + 0.3 * torch.randn_like(frames)
    return F.cross_entropy(model(noisy, lengths), speakers, label_smoothing=0.1)


def main(epochs=30, seed=0):
    torch.manual_seed(seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    (frames, *rest), (test_frames, test_lengths, test_speakers) = rf.to(
        (load("TRAIN"), load("TEST")), device
    )
    real = frames[~frames[..., 0].isnan()]
    frames, test_frames = ((x - real.mean(0)) / real.std(0) for x in (frames, test_frames))

    model = rf.to(Speakers(), device)
    data = torch.utils.data.DataLoader(list(zip(frames, *rest, strict=True)), 30, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, epochs * len(data))
    rf.train(loss, model, data, optimizer, epochs=epochs, scheduler=scheduler, clip_norm=1.0)

    with torch.no_grad():
        guesses = model.eval()(test_frames, test_lengths).argmax(1)
        print(model.listen.explain(test_frames, lengths=test_lengths))
    accuracy = (guesses == test_speakers).float().mean().item()
    print(f"test accuracy: {accuracy:.1%} of {len(guesses)} held-out utterances")
    return accuracy


if __name__ == "__main__":
    main()
