"""The order of the training data, as functions of an example's number. They hold no state, and take constant time."""

import hashlib
from collections.abc import Sequence
from fractions import Fraction


def keyed_hash(*parts: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def shuffled(index: int, size: int, key: int) -> int:
    """The `index`-th element of a permutation of range(`size`).

    A Feistel network permutes the next power of four; applying it until the result is in range permutes the range.
    """
    bits = max(1, ((size - 1).bit_length() + 1) // 2)
    while True:
        left, right = divmod(index, 1 << bits)
        for turn in range(4):
            left, right = right, left ^ (keyed_hash(key, turn, right) % (1 << bits))
        index = left << bits | right
        if index < size:
            return index


def interleave(index: int, weights: Sequence[Fraction]) -> tuple[int, int]:
    """Which stream the `index`-th example of a weighted mixture comes from, and its number in that stream."""
    for stream, weight in enumerate(weights[:-1]):
        share = weight / sum(weights[stream:])
        taken = int(index * share)
        if int((index + 1) * share) > taken:
            return stream, taken
        index -= taken
    return len(weights) - 1, index
