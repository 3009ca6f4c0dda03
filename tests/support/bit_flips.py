"""Corrupts a GGUF file in place. A server that maps the file sees its own weights change."""

import os
import random
from functools import cache

EXPONENT_BITS = range(23, 31)  # of a float32


def flip_exponent_bits(path, *, seed, bits=EXPONENT_BITS):
    """One of `bits`, in each of three norm weights. The same seed flips them back."""
    rng = random.Random(seed)
    with path.open("r+b") as file:
        for offset, count in rng.sample(_norms(path), 3):
            at = offset + 4 * rng.randrange(count)
            weight = int.from_bytes(os.pread(file.fileno(), 4, at), "little")
            os.pwrite(file.fileno(), (weight ^ 1 << rng.choice(bits)).to_bytes(4, "little"), at)


@cache
def _norms(path):
    import gguf

    tensors = gguf.GGUFReader(path).tensors
    return [(t.data_offset, t.n_elements) for t in tensors if t.name.endswith("ffn_norm.weight")]
