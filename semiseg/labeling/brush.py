"""Label Studio's brush encoding: run lengths in a bit stream, over the bytes of an RGBA canvas.

The header is the byte count (32 bits), the word size (5) and four run widths (4 each), the last five
stored minus one. Each run is a repeat flag (1), the choice of width (2), its length minus one, and
then one repeated word or that many literal ones. The vendor's SDK has a codec too, but it brings a
whole API client with it and visits every byte in Python.
"""

import io

import numpy as np

RUN_WIDTHS = (3, 4, 8, 16)
WORD_SIZE = 8


def decode_alpha(rle: bytes, width: int, height: int) -> np.ndarray:
    """Decode the canvas's alpha channel, uint8 [height, width]."""
    bits = io.StringIO(f"{int.from_bytes(rle):0{8 * len(rle)}b}")

    def take(count: int) -> int:
        if len(digits := bits.read(count)) < count:
            raise ValueError("the brush data is cut short")
        return int(digits, 2)

    if (total := take(32)) != 4 * width * height:
        raise ValueError(f"a brush covers {total // 4} pixels, not {width}x{height}")
    word_size = take(5) + 1
    run_widths = [take(4) + 1 for _ in range(4)]
    values: list[int] = []
    edges = [0]
    while (start := edges[-1]) < total:
        repeats = take(1)
        end = start + take(run_widths[take(2)]) + 1
        word_ends = [end] if repeats else range(start + 1, end + 1)
        for edge in word_ends:
            values.append(take(word_size))
            edges.append(edge)
    alpha_bytes_per_run = np.diff(np.minimum(edges, total) // 4)
    return np.repeat(np.array(values, np.uint8), alpha_bytes_per_run).reshape(height, width)


def encode(mask: np.ndarray) -> list[int]:
    """Encode a boolean mask as a region's `rle` list."""
    flat = mask.ravel()
    starts = np.flatnonzero(np.r_[True, flat[1:] != flat[:-1]])
    fields = [f"{4 * flat.size:032b}{WORD_SIZE - 1:05b}", *(f"{width - 1:04b}" for width in RUN_WIDTHS)]
    longest = 1 << RUN_WIDTHS[-1]
    for painted, length in zip(flat[starts], (4 * np.diff(starts, append=flat.size)).tolist(), strict=True):
        for offset in range(0, length, longest):
            stored = min(longest, length - offset) - 1
            choice = next(i for i, width in enumerate(RUN_WIDTHS) if stored < 1 << width)
            fields.append(f"1{choice:02b}{stored:0{RUN_WIDTHS[choice]}b}{255 if painted else 0:08b}")
    bits = "".join(fields)
    bits += "0" * (-len(bits) % 8)
    return list(int(bits, 2).to_bytes(len(bits) // 8))
