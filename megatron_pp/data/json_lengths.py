"""Measures long JSON records ahead of the parser, which would take minutes and gigabytes to reach the limit."""

from collections.abc import Generator
from pathlib import Path

import numpy as np

from megatron_pp.data import text_file


def record_ends(path: Path, block_chars: int) -> Generator[int, None, None]:
    """The offset after each block in which a record ends, and after the last. Stops at a record that is too long."""
    depth, in_string, last_end, escape = 0, False, 0, ""
    with text_file.open_text(path, lambda _: None, is_json=True) as file:
        while block := file.read_unchecked(block_chars):
            block = (escape + block).replace("\\\\", "  ").replace('\\"', "  ")
            codes = np.frombuffer(block.encode("ascii", "replace"), np.uint8)
            quoted = np.logical_xor.accumulate(codes == ord('"')) ^ in_string
            braces = codes[((codes == ord("{")) | (codes == ord("}"))) & ~quoted]
            depths = np.append(0, np.where(braces == ord("{"), 1, -1).cumsum()) + depth
            depth, in_string, escape = depths[-1], quoted[-1], "\\" * block.endswith("\\")
            if depths.min() <= 0:
                last_end = file.offset
                yield last_end
            elif file.offset - last_end > text_file.MAX_LINE_CHARS:
                return
        yield file.offset
