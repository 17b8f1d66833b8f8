"""The state of every source of randomness that a training run draws on."""

import random
from typing import Any

import numpy as np
import torch


def capture(data: Any, device: torch.device) -> dict[str, Any]:
    """The global generators' states, and those of the generators that `data` shuffles with."""
    name, key, *position = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (name, np.asarray(key).tolist(), *position),
        "torch": torch.get_rng_state(),
        "gpu": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        "data": [_state_of(generator) for generator in _generators(data)],
    }


def restore(state: dict[str, Any], data: Any, device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and state["gpu"] is not None:
        torch.cuda.set_rng_state(state["gpu"], device)
    for generator, generator_state in zip(_generators(data), state["data"], strict=False):
        if isinstance(generator, torch.Generator):
            generator.set_state(generator_state)
        elif isinstance(generator, random.Random):
            generator.setstate(generator_state)
        else:
            generator.bit_generator.state = generator_state


def parts_of(data: Any) -> list[Any]:
    """`data`, and the loader, samplers and dataset inside it."""
    parts = [data]
    for part in parts:
        for name in ("loader", "batch_sampler", "sampler", "dataset"):
            inner = getattr(part, "__dict__", {}).get(name)
            if inner is not None and not any(inner is known for known in parts):
                parts.append(inner)
    return parts


def _generators(data: Any) -> list[Any]:
    attributes = [a for part in parts_of(data) for a in getattr(part, "__dict__", {}).values()]
    kinds = torch.Generator | random.Random | np.random.Generator
    return [attribute for attribute in attributes if isinstance(attribute, kinds)]


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.bit_generator.state
