"""How wide the diagonal blocks of a side are."""

from math import ceil

FEWEST_ROWS = 256
SMALL_SIDE, ENTRIES_PER_WEIGHT = 2**20, 4
NO_MATRIX = 0  # the width of a side that its rule narrows


def within_entries(size: int, biases: int, entries: int) -> int:
    """The width of nearly equal blocks that hold so many entries, the biases' aside."""
    counted = max(1, size - biases)
    if (limit := entries // counted) >= counted:
        return size
    # A width that can be halved down to `FEWEST_ROWS` lets `within_rows` take its blocks from inside these.
    unit = 1 << (max(1, ceil(limit / FEWEST_ROWS)) - 1).bit_length()
    return unit * ceil(size / unit / ceil(counted / (limit - limit % unit))) if limit > 1 else NO_MATRIX


def within_rows(size: int, biases: int, width: int, rows: int) -> int:
    """The width of blocks that lie inside those of `width`, and are worth their cost for a batch of so many rows."""
    limit = max(FEWEST_ROWS, rows)
    if width <= limit + biases:
        return width
    if width == size:
        return ceil(size / ceil((size - biases) / limit))
    return next(each for each in range(limit + biases, 0, -1) if width % each == 0)
