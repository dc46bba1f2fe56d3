"""Seeds for the random ops, made on the host."""

import numpy as np

MAX_UINT32 = 2**32 - 1
MAX_UINT64 = 2**64 - 1


def create_seeds(
    seed: int,
    offset: int = 0,
    batches_per_step: int = 1,
    gradient_accumulation_factor: int = 1,
    replicas: int = 1,
) -> np.ndarray:
    """Return seeds for the random ops, each a pair of uint32, to be fed to a stream.

    Args:
        seed: An integer. NumPy's default generator is seeded with `seed + offset`.
        offset: An integer such as the step's number, to get new seeds for each run.
        batches_per_step: The size of the first axis.
        gradient_accumulation_factor: The size of the second axis.
        replicas: The size of the third axis.

    Returns:
        An array of shape `(batches_per_step, gradient_accumulation_factor, replicas, 2)`, without
        the axes of size 1.

    Raises:
        ValueError: `seed + offset` is negative.

    Examples:
        >>> seeds = xljax.create_seeds(42, batches_per_step=8, replicas=4)
        >>> seeds.shape, seeds.dtype.name
        ((8, 4, 2), 'uint32')
    """
    shape = (batches_per_step, gradient_accumulation_factor, replicas)
    generator = np.random.default_rng(seed + offset)
    drawn = generator.integers(0, MAX_UINT64, shape, np.uint64, endpoint=True)
    return np.stack([drawn >> 32, drawn & MAX_UINT32], axis=-1).astype(np.uint32).squeeze()


def uint64_to_two_uint32(num: int) -> tuple[np.uint32, np.uint32]:
    """Return the high and the low word of a 64-bit number."""
    high, low = divmod(_in_range(num, MAX_UINT64), 2**32)
    return np.uint32(high), np.uint32(low)


def two_uint32_to_uint64(a: int, b: int) -> np.uint64:
    """Return the 64-bit number whose high word is `a` and whose low word is `b`."""
    return np.uint64(_in_range(a, MAX_UINT32) << 32 | _in_range(b, MAX_UINT32))


def _in_range(number: int, largest: int) -> int:
    if not 0 <= int(number) <= largest:
        raise ValueError(f"{number} is not between 0 and {largest}.")
    return int(number)
