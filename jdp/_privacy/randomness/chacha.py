"""The cryptographic generator of `secure=True`."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jdp._privacy.randomness.generator import Generator
from jdp._types import AnyArray, Words

_CONSTANTS = np.frombuffer(b"expand 32-byte k", "<u4")
_COLUMNS = tuple((i, 4 + i, 8 + i, 12 + i) for i in range(4))
_DIAGONALS = tuple((i, 4 + (i + 1) % 4, 8 + (i + 2) % 4, 12 + (i + 3) % 4) for i in range(4))


@dataclasses.dataclass(frozen=True)
class ChaCha20(Generator):
    """The block function of RFC 8439. A counter is its block count, and then its nonce."""

    key_words = 8

    def block(self, key: Words, counter: Sequence[AnyArray]) -> Sequence[AnyArray]:
        first = [*_CONSTANTS, *(key[i] for i in range(self.key_words)), *counter]
        x = list(first)

        def mix(target: int, added: int, turned: int, turn: int) -> None:
            x[target] = x[target] + x[added]
            word = x[turned] ^ x[target]
            x[turned] = (word << np.uint32(turn)) | (word >> np.uint32(32 - turn))

        with np.errstate(over="ignore"):
            for a, b, c, d in (_COLUMNS + _DIAGONALS) * 10:
                for step in ((a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)):
                    mix(*step)
            return [mixed + word for mixed, word in zip(x, first, strict=True)]
