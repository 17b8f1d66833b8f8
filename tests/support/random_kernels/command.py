"""Checks the random kernels of a range of seeds, and prints each one's outcome as it comes."""

import argparse
import faulthandler
import gc
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial

import torch
from support.random_kernels.checks import Disagreement, Inconclusive, check
from support.random_kernels.generator import generate
from support.random_kernels.shrinking import shrink
from support.random_kernels.variations import vary

_SEEDS_PER_PROCESS = 400  # Python's cache of source lines keeps every kernel's text.
_PATIENCE = 1800  # Seconds for one seed.


def start_worker():
    torch.set_num_threads(1)
    faulthandler.enable()
    # Searching torch's objects for garbage would take a tenth of the time.
    gc.freeze()
    gc.set_threshold(200_000)


def outcome(options, seed):
    """A word for how it went, and what there is to say about it."""
    faulthandler.dump_traceback_later(_PATIENCE, exit=True)
    program = vary(generate(seed), seed)
    run = partial(check, device=options.device, seed=seed, only=options.only)
    try:
        return run(program), ""
    except Inconclusive:
        return "inconclusive", ""
    except Disagreement as error:
        if not options.shrink:
            return "FAILED", " ".join(str(error).split())[:300]
        return "FAILED", f"{''.join(traceback.format_exception(error))}\n{shrink(program, run)}"
    except Exception as error:
        return "FAILED", f"in the check itself: {error!r}"


def outcomes(options, seeds):
    """Each beside its seed. Pools take turns, because one that replaces its workers can hang."""
    share, context = _SEEDS_PER_PROCESS * options.workers, multiprocessing.get_context("spawn")
    for first in range(0, len(seeds), share):
        with ProcessPoolExecutor(options.workers, context, start_worker) as pool:
            jobs = {pool.submit(outcome, options, x): x for x in seeds[first : first + share]}
            yield from ((jobs[job], job.result()) for job in as_completed(jobs))


def main():
    parser = argparse.ArgumentParser(prog="python -m support.random_kernels", description=__doc__)
    parser.add_argument("start", type=int, help="the first seed")
    parser.add_argument("count", type=int, nargs="?", default=1, help="how many seeds")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--only", help='one stage after the interpreter, such as "reverse mode"')
    parser.add_argument("--shrink", action="store_true", help="print each failure, made small")
    options = parser.parse_args()

    seeds = range(options.start, options.start + options.count)
    counts, start = Counter(), time.time()
    with tempfile.TemporaryDirectory() as os.environ["REFLUENT_CACHE_DIR"]:
        for seed, (word, detail) in outcomes(options, seeds):
            counts[word] += 1
            print(seed, word, detail, flush=True)
    print(f"{dict(counts)} in {time.time() - start:.0f} s")
    sys.exit(counts["FAILED"] > 0)
