"""JPEG data. Its decoders make up the pixels that a damaged file lacks, unless they are kept from it."""

import re

import numpy as np
import simplejpeg

from ..settings import Shape

END = b"\xff\xd9"
_LOST_PIXELS = re.compile(
    "premature end of data segment|bad (Huffman|arithmetic) code|instead of RST"
    r"|\d{3} extraneous bytes before marker 0x(d[0-7a]|c4)"  # Too many for padding, and in the midst of the pixels.
)
_READ_AHEAD = 16


class LostPixels(Exception):
    """The decoder found data missing."""


def decode_if_sound(data: bytes, least: Shape | None, is_cmyk: bool = False) -> np.ndarray | None:
    """(h, w, C) uint8 at the smallest scale that gives `least`, or whole. None if its first flaw may be harmless."""
    height, width = least or (0, 0)
    try:
        return simplejpeg.decode_jpeg(data, "CMYK" if is_cmyk else "RGB", min_height=height, min_width=width)
    except ValueError as error:
        if _LOST_PIXELS.search(str(error)):
            raise LostPixels from None
        return None


def without_end(data: bytes) -> bytes:
    """A decoder takes the end marker as leave to make up the rest. Without it, missing pixels are an error."""
    return data[: -len(END)] + bytes(_READ_AHEAD) if data.endswith(END) else data
