"""NVIDIA GPUs as the schedules see them, from their data sheets."""

from refluent.recurrent.schedules.chip import Chip


def _no_clusters(size):
    return 0


CHIPS = {
    "sm_75": Chip((7, 5), 40, 1.59, 65_536, 4 << 20, 320, _no_clusters),  # T4
    "sm_80": Chip((8, 0), 108, 1.41, 166_912, 40 << 20, 1555, _no_clusters),  # A100
    "sm_89": Chip((8, 9), 128, 2.52, 101_376, 72 << 20, 1008, _no_clusters),  # RTX 4090
    "sm_90": Chip((9, 0), 132, 1.98, 232_448, 50 << 20, 3350, lambda size: 7 * (16 // size)),
    "sm_100": Chip((10, 0), 148, 1.96, 232_448, 126 << 20, 8000, lambda size: 8 * (16 // size)),
    "sm_120": Chip((12, 0), 170, 2.41, 101_376, 96 << 20, 1792, lambda n: 11 * (8 // n) * 2),
}
H100 = CHIPS["sm_90"]
