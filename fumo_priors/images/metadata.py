"""What a result keeps of its photo: the colour space, the transparency and the date. Never the location."""

import io
import re
import struct
import zlib

import numpy as np
from PIL import Image
from PIL.ExifTags import IFD, Base

from . import png
from .decoder import Picture
from .pixels import encode, resize, upright

_DATES = (Base.DateTimeOriginal, Base.DateTimeDigitized, Base.OffsetTimeOriginal, Base.SubsecTimeOriginal)
_UNSPECIFIED = 2  # As a code point of ITU-T H.273.
_BT709, _SRGB_CURVE = 1, 13
# Its gamma, and then its white, red, green and blue as (x, y), all times 100,000.
_ADOBE_RGB = [
    (b"gAMA", struct.pack(">I", 45471)),
    (b"cHRM", struct.pack(">8I", 31270, 32900, 64000, 33000, 21000, 71000, 15000, 6000)),
]


def png_like(original: Picture, image: np.ndarray, marks: dict[str, str], is_result: bool = True) -> list[bytes]:
    """The pieces of a PNG file with (H, W, 3) uint8 `image`, which was made from `original`, and `marks` as text."""
    if original.has_alpha and is_result:  # A side-by-side picture has another shape.
        image = np.dstack([image, resize(upright(original.pixels()[..., 3], original.orientation), image.shape[:2])])
    added = [*_colour_chunks(original), *_date_chunks(original), *(png.text_chunk(*mark) for mark in marks.items())]
    return png.with_chunks(encode(image), added)


def _colour_chunks(original: Picture) -> list[png.Chunk]:
    declared = list(png.chunks(io.BytesIO(original.data), b"cICP", b"cHRM", b"gAMA", b"sRGB"))
    if (profile := original.profile) and profile[16:20] == b"RGB ":  # Other kinds have been converted to sRGB.
        return [(b"iCCP", b"ICC profile\0\0" + zlib.compress(profile)), *(one for one in declared if one[0] != b"sRGB")]
    if original.format in ("heif", "avif") and (box := re.search(b"colrnclx\0(.)\0(.)", original.data, re.DOTALL)):
        codes = [
            usual if code == _UNSPECIFIED else code
            for code, usual in zip(box[1] + box[2], (_BT709, _SRGB_CURVE), strict=True)
        ]
        return [] if codes == [_BT709, _SRGB_CURVE] else [(b"cICP", bytes([*codes, 0, 1]))]
    return declared or (_ADOBE_RGB if original.tags.get("interoperability") == "R03" else [])


def _date_chunks(original: Picture) -> list[png.Chunk]:
    exif = Image.Exif()
    texts = {tag: value for tag, value in original.tags.items() if isinstance(value, str) and len(value) < 64}
    if Base.DateTime in texts:
        exif[Base.DateTime] = texts[Base.DateTime]
    if taken := {tag: texts[tag] for tag in _DATES if tag in texts}:
        exif[IFD.Exif] = taken
    return [(b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0"))] if exif else []
