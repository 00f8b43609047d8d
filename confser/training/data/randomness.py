"""Every random number of a run derives from its seed and from what the number is for. There is no state."""

import unicodedata

import numpy as np
import xxhash
from numpy.typing import NDArray


def generator(seed: int, purpose: str, *place: int | str) -> np.random.Generator:
    # An accent in a layer's name may be typed as one character or as two.
    text = unicodedata.normalize("NFC", "\0".join(map(str, (seed, purpose, *place))))
    key = text.encode("utf-8", "surrogatepass")
    return np.random.Generator(np.random.PCG64(xxhash.xxh3_128_intdigest(key)))


def shuffled(size: int, rng: np.random.Generator) -> NDArray[np.intp]:
    # numpy keeps the raw stream the same across its releases, which it does not promise of `permutation`.
    return np.argsort(rng.bit_generator.random_raw(size), kind="stable")
