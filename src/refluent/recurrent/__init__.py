"""Recurrent layers: any cell, traced, fused into one loop and differentiated."""

from refluent.recurrent.bidirectional import Bidirectional
from refluent.recurrent.errors import FusionError, FusionWarning, RecurrenceError
from refluent.recurrent.layer import Recurrence
from refluent.recurrent.stock import GRU, LSTM, RNN
from refluent.recurrent.swapping import restore_recurrent, swap_recurrent

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Bidirectional",
    "FusionError",
    "FusionWarning",
    "Recurrence",
    "RecurrenceError",
    "restore_recurrent",
    "swap_recurrent",
]
