"""Kills a training run again and again, at random moments, until it finishes.

Each attempt is a fork, which spares it the import of PyTorch. Prints how each one ended.
"""

import os
import random
import signal
import sys
import time
from pathlib import Path

import safetensors.torch
import torch
from support.training import noisy_run

import refluent as rf


def die_in_a_save(saves_before):
    write = safetensors.torch.save_file

    def write_or_die(tensors, filename, metadata):
        nonlocal saves_before
        write(tensors, filename, metadata)
        saves_before -= 1
        if saves_before < 0:
            os.truncate(filename, os.path.getsize(filename) // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    safetensors.torch.save_file = write_or_die


def attempt(number, folder, rng):
    """Runs until it finishes or is killed: by turns in a save, and some time after a step."""
    delay, saves = rng.uniform(0, 0.01), rng.randint(1, 2)
    stepped, announce = os.pipe()
    child = os.fork()
    if not child:
        if number % 2 == 0:
            die_in_a_save(saves)
        run = noisy_run(seed=number)
        options = {"checkpoint": folder / "checkpoint", "checkpoint_every": 1}
        rf.train(**run, **options, callbacks=[lambda: os.write(announce, b".")])
        rf.save(folder / "final", run["model"])
        os._exit(0)
    os.close(announce)
    if number % 2 and os.read(stepped, 1):
        time.sleep(delay)
        os.kill(child, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


if __name__ == "__main__":
    torch.set_num_threads(1)
    # The run to compare with is made here, because rounding depends on the number of threads.
    undisturbed = noisy_run()
    rf.train(**undisturbed)
    rf.save(Path(sys.argv[1], "undisturbed"), undisturbed["model"])
    rng = random.Random(0)
    for number in range(60):
        ending = attempt(number, Path(sys.argv[1]), rng)
        print(ending, flush=True)
        if ending != -signal.SIGKILL:
            break
