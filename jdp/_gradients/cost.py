"""The static model that picks between the factored and the dense form.

Both forms do the same large product, so they differ only in what is done to each example's
numbers. Dense gradients are written once and read three times. Factors take about as many
passes, and their Gram matrices cost a further T multiplications an entry.
"""

from collections.abc import Sequence

from jdp._factored.blocks import Block
from jdp._gradients.lazy import Declined

# The number of positions at which the Gram matrices take as long as the passes.
_POSITIONS_PER_PASS = 96

# For the sake of time, the dense form may take up to this many times the memory of the factors.
_MEMORY_FOR_TIME = 3

# Above this many entries, memory is what limits the batch, so it is never traded for time.
_LARGE = 2**22

# Beyond this many look-ups, sorting them is cheaper than comparing every pair.
_FEW_ROWS = 64


def should_merge_rows(positions: int) -> bool:
    return positions > _FEW_ROWS


def worth_tracking(entries: int, size: int) -> bool:
    """Whether a product might be worth keeping factored, judging by its memory alone."""
    return entries < size


def too_large(positions: int, entries: int, size: int) -> str:
    return f"smaller than its factors at {positions} positions ({size} against {entries} values)"


def judge(blocks: Sequence[Block], size: int) -> str:
    """Describes one example's blocks if they beat `size` dense values, and declines if not."""
    if not blocks:
        return "the loss does not depend on it"
    memory, time, most = 0, 0.0, 0
    for block in blocks:
        stack = block.terms[0][0].shape[0]
        positions = sum(term[0].shape[1] for term in block.terms)
        held = sum(factor.size for term in block.terms for factor in term)
        pairs = 0 if block.distinct else positions - 1
        memory += max(held, stack * positions * pairs)
        time += held * max(1, 0.5 + pairs / _POSITIONS_PER_PASS)
        most = max(most, positions)
    if not worth_tracking(memory, size):
        raise Declined(too_large(most, memory, size))
    if time >= size and size <= min(_MEMORY_FOR_TIME * memory, _LARGE):
        raise Declined(f"faster than Gram matrices over {most} positions")
    return f"used at {most} position{'s' * (most > 1)}"
