"""Independent random streams, all derived from a search's one seed."""

import hashlib


def derive_seed(seed: int, *purpose: int | str) -> int:
    """A 31-bit seed that depends on the arguments alone, in any process and release."""
    digest = hashlib.sha256(repr((seed, *purpose)).encode()).digest()
    return int.from_bytes(digest[:4], "big") >> 1
