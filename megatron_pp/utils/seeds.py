"""Derives random seeds from names, so that no random number depends on the rank that draws it."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """Returns a 63-bit seed that is the same in every process and release."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
