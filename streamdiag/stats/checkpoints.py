"""The lengths at which a run is judged: k 2^j draws for k = 16 to 31, which is 2k whole blocks."""

SLOTS = 64  # when this many blocks are full, neighbours merge
FEWEST_BLOCKS = SLOTS // 2


def block_width(count: int) -> int:
    return 1 << (count // SLOTS).bit_length()


def next_checkpoint(count: int) -> int:
    step = 2 * block_width(count)
    return max(FEWEST_BLOCKS, (count // step + 1) * step)
