"""The state of every source of randomness that a training run draws on."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

_GENERATORS = torch.Generator | random.Random | np.random.Generator | np.random.RandomState
_INNER = (
    "loader",
    "batch_sampler",
    "sampler",
    "dataset",
    "datasets",
    "transform",
    "transforms",
    "collate_fn",
)


def capture(owners: Sequence[Any], device: torch.device) -> dict[str, Any]:
    """The global generators' states, and those of the generators that data and modules hold."""
    name, key, *position = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (name, np.asarray(key).tolist(), *position),
        "torch": torch.get_rng_state(),
        "gpu": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        "data": [_state_of(generator) for generator in _generators(owners)],
    }


def restore(state: dict[str, Any], owners: Sequence[Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and state["gpu"] is not None:
        torch.cuda.set_rng_state(state["gpu"], device)
    for generator, generator_state in zip(_generators(owners), state["data"], strict=False):
        if isinstance(generator, torch.Generator):
            generator.set_state(generator_state)
        elif isinstance(generator, random.Random):
            generator.setstate(generator_state)
        elif isinstance(generator, np.random.RandomState):
            generator.set_state(generator_state)
        else:
            generator.bit_generator.state = generator_state


def parts_of(data: Any) -> list[Any]:
    """`data`, and the loader, samplers, datasets and transforms inside it."""
    parts, known = [data], {id(data), id(None)}
    for part in parts:
        for name in _INNER:
            held: Any = getattr(part, "__dict__", {}).get(name)
            several = name.endswith("s") and isinstance(held, list | tuple)
            for inner in held if several else [held]:
                if id(inner) not in known:
                    known.add(id(inner))
                    parts.append(inner)
    return parts


def _generators(owners: Sequence[Any]) -> list[Any]:
    parts = [part for owner in owners for part in parts_of(owner)]
    attributes = [a for part in parts for a in getattr(part, "__dict__", {}).values()]
    stateless = random.SystemRandom
    return [a for a in attributes if isinstance(a, _GENERATORS) and not isinstance(a, stateless)]


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state
