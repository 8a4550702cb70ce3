"""Random numbers that depend on what they are for, and never on what was drawn before."""

import enum

import numpy as np


class Purpose(enum.IntEnum):
    """Keeps the streams apart. The values are part of the data order that checkpoints rely on."""

    ORDER = 0
    PROBABILITY = 1
    DROPOUT = 2
    NOISE = 3
    DONOR = 4
    MASKING = 5
    PERMUTATION = 6
    WINDOW = 7
    SPANS = 8


def generator(seed: int, purpose: Purpose, *place: int) -> np.random.Generator:
    return np.random.default_rng([seed, purpose, len(place), *place])


def uniform(seed: int, purpose: Purpose, *place: int | np.ndarray) -> np.ndarray:
    """A number in [0, 1) for each element of the broadcast arguments."""
    return (random_bits(seed, purpose, *place) >> np.uint64(11)) * 2.0**-53


def random_bits(seed: int, purpose: Purpose, *place: int | np.ndarray) -> np.ndarray:
    """64 bits for each element of the broadcast arguments."""
    state = np.zeros(1, np.uint64)
    for part in (seed, int(purpose), *place):
        state = scramble(state + np.asarray(part).astype(np.uint64))
    return state


def scramble(values: np.ndarray) -> np.ndarray:
    """The SplitMix64 mixing function, on an array of uint64."""
    state = values + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))
