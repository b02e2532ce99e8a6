"""What a result keeps of its photo: the colour space, the transparency and the date. Never the location."""

import io
import json
import re
import struct
import zlib
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image
from PIL.ExifTags import IFD, Base
from PIL.JpegImagePlugin import JpegImageFile

from ..errors import BadInput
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
_SRGB = {
    (b"gAMA", struct.pack(">I", 45455)),
    (b"cHRM", struct.pack(">8I", 31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000)),
    (b"cICP", bytes([_BT709, _SRGB_CURVE, 0, 1])),
}
_LONGEST_JPEG = 65_500


def png_like(original: Picture, image: np.ndarray, marks: dict[str, str], is_result: bool = True) -> list[bytes]:
    """The pieces of a PNG file with (H, W, 3) uint8 `image`, which was made from `original`, and `marks` as text."""
    if original.has_alpha and is_result:  # A side-by-side picture has another shape.
        image = np.dstack([image, resize(upright(original.pixels()[..., 3], original.orientation), image.shape[:2])])
    added = [*_colour_chunks(original), *_date_chunks(original), *(png.text_chunk(*mark) for mark in marks.items())]
    return png.with_chunks(encode(image), added)


def jpeg_like(original: Picture, image: np.ndarray, marks: dict[str, str], is_result: bool = True) -> list[bytes]:
    """The same as a JPEG file, with `marks` in its comment."""
    colour, exif, profile = _colour_chunks(original), _dates(original), None
    if original.has_alpha and is_result and original.pixels()[..., 3].min() < 255:
        raise BadInput(f"{original.path} has transparency, which needs --format png")
    if max(image.shape) > _LONGEST_JPEG:
        raise BadInput(f"{original.path} is too long for a JPEG file, and needs --format png")
    if b"iCCP" in dict(colour):
        profile = original.profile
    elif colour == _ADOBE_RGB:  # Said as cameras say it.
        exif[IFD.Exif] = {**exif.get(IFD.Exif, {}), Base.ColorSpace: 0xFFFF, IFD.Interop: {1: "R03"}}
    elif b"sRGB" not in dict(colour) and not set(colour) <= _SRGB:
        raise BadInput(f"{original.path} has a colour space with no ICC profile, which needs --format png")
    file, kept = io.BytesIO(), {"icc_profile": profile, "exif": exif, "comment": json.dumps(marks)}
    Image.fromarray(image).save(file, "JPEG", quality=95, subsampling=0, **kept)
    return [file.getvalue()]


def read_marks(file: str | Path) -> dict[str, str]:
    """What `png_like` or `jpeg_like` has put in a file. Anybody else's has other texts, or none."""
    with Path(file).open("rb") as opened:
        if texts := png.texts(opened):
            return texts
        opened.seek(0)
        try:
            return msgspec.json.decode(JpegImageFile(opened).info.get("comment", b"{}"), type=dict[str, str])
        except (SyntaxError, OSError, ValueError, msgspec.DecodeError):
            return {}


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
    return [(b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0"))] if (exif := _dates(original)) else []


def _dates(original: Picture) -> Image.Exif:
    exif = Image.Exif()
    texts = {tag: value for tag, value in original.tags.items() if isinstance(value, str) and len(value) < 64}
    if Base.DateTime in texts:
        exif[Base.DateTime] = texts[Base.DateTime]
    if taken := {tag: texts[tag] for tag in _DATES if tag in texts}:
        exif[IFD.Exif] = taken
    return exif
