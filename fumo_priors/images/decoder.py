"""Opening a photo's bytes: with libvips, with Pillow for the formats that its wheel lacks, and with simplejpeg."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pillow_heif
import pyvips
from PIL import Image, UnidentifiedImageError
from PIL.ExifTags import IFD, Base

from ..errors import BadInput
from ..settings import Shape
from . import jpeg, png

MAX_PIXELS = 200_000_000
_PILLOW_FORMATS = ("BMP", "AVIF", "HEIF", "PPM", "JPEG2000")
_VIPS_OPTIONS: dict[str, dict[str, Any]] = {
    "jpeg": {"fail_on": "truncated"},
    "png": {"unlimited": True},  # Editors write profiles and XMP of many megabytes.
    "webp": {},
    "tiff": {},
    "gif": {},
}
_LZMA_AND_ZSTD, _TIFF_JPEG, _YCBCR_AND_LAB = (34925, 50000), 7, (6, 8)

pillow_heif.register_heif_opener()
pyvips.cache_set_max(0)  # It would keep the last hundred photos' bytes.
# Pillow's own limit is lower than ours, and would refuse a 200-megapixel phone photo.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", f"Image size .* exceeds limit of {MAX_PIXELS} ")  # We refuse those.


class Picture:
    """One image file, of which only the header has been read. Every failure is a `BadInput` that names it."""

    def __init__(self, data: bytes, path: str | Path) -> None:
        self.data, self.path = data, path
        self.format = ""
        self._pillow: Any = None
        with self._decoding():
            with suppress(UnidentifiedImageError):
                self._pillow = Image.open(io.BytesIO(data), formats=_PILLOW_FORMATS)
            self.format = self._pillow.format.lower() if self._pillow else self._vips_format()
            if self.format == "tiff" and self._is_for_pillow():
                self._pillow = Image.open(io.BytesIO(data), formats=["TIFF"])
            self._header: Any = self._pillow or self._open_with_vips()
            if self._header.width * self._header.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if self._pillow.mode == "F" if self._pillow else self._header.format not in ("uchar", "ushort"):
                raise ValueError("32-bit, signed and float pixels have no agreed white; save it with 8 or 16 bits")
            if (pages := self._count_pages()) > 1:
                raise ValueError(f"it has {pages} pages or frames; save each as a file of its own")

    @property
    def shape(self) -> Shape:
        """Upright."""
        stored = (self._header.height, self._header.width)
        return stored[::-1] if self.orientation > 4 else stored

    @cached_property
    def orientation(self) -> int:
        """As EXIF counts it, from 1 to 8."""
        if self._pillow and self.format == "tiff":  # Pillow turns these itself.
            return 1
        found = self.tags.get(Base.Orientation) if self._pillow or self.format == "png" else self._field("orientation")
        return int(found) if found and found in range(1, 9) else 1

    @cached_property
    def tags(self) -> dict[Any, Any]:
        """Its EXIF tags, less the location, with the interoperability index under its name. Junk gives none."""
        found: dict[Any, Any] = {}
        with suppress(Exception):  # Pillow's parser raises nearly anything for junk.
            exif, file = Image.Exif(), io.BytesIO(self.data)
            if self.format == "tiff":
                exif.load_from_fp(file)
            elif block := png.exif(file) or self._field("exif-data", "exif"):
                exif.load(block)
            found |= exif
            found |= exif.get_ifd(IFD.Exif)
            found["interoperability"] = exif.get_ifd(IFD.Interop).get(1)
        return found

    @property
    def profile(self) -> bytes | None:
        """Its ICC profile, for any colour space."""
        return self._field("icc-profile-data", "icc_profile")

    @property
    def has_alpha(self) -> bool:
        return self._pillow.has_transparency_data if self._pillow else bool(self._header.hasalpha())

    @property
    def is_plain(self) -> bool:
        """Whether a naive reader gets the same pixels from it."""
        if self._pillow:
            return self.format == "bmp" and self._pillow.mode == "RGB"
        is_rgb = (self._header.interpretation, self._header.bands, self._field("palette")) == ("srgb", 3, None)
        is_whole = self.format == "png" or (self.format == "jpeg" and self.data.endswith(jpeg.END))
        return is_rgb and is_whole and self.orientation == 1

    def pixels(self, shrink: int = 1, scale: int = 1) -> np.ndarray:
        """(H, W, 3) uint8 RGB, or RGBA if it has alpha, as stored: not yet upright.

        `shrink` divides the sides. So does `scale`, which is for a JPEG only, and spares most of its decoding.
        """
        with self._decoding():
            if self._pillow:
                return np.asarray(_pillow_rgb(self._pillow).reduce(shrink))
            if self.format == "jpeg":
                return self._jpeg_pixels(shrink, scale)
            return _vips_rgb(self._open_with_vips(), shrink)

    def _jpeg_pixels(self, shrink: int, scale: int) -> np.ndarray:
        """simplejpeg is a third faster, and tells of any flaw. libvips converts inks, streams, and forgives flaws."""
        header, is_cmyk = self._header, self._header.interpretation == "cmyk"
        if is_cmyk or shrink > 1:
            jpeg.decode_if_sound(self.data, (1, 1), is_cmyk)  # Only to check it.
        else:
            least = (header.height // scale, header.width // scale) if scale > 1 else None
            if (pixels := jpeg.decode_if_sound(self.data, least)) is not None:
                return pixels

        def with_vips(data: bytes, **options: Any) -> np.ndarray:
            return _vips_rgb(self._open_with_vips(data, shrink=scale, **options), shrink)

        try:
            return with_vips(self.data if self._field("jpeg-multiscan") else jpeg.without_end(self.data))
        except pyvips.Error:
            if self.data.endswith(jpeg.END):
                raise
            # Some phones leave out the end marker. The pixels are whole if what follows makes no difference.
            ended = with_vips(self.data + jpeg.END, fail_on="warning")
            if not np.array_equal(ended, with_vips(self.data + b"\xaa" * 64 + jpeg.END, fail_on="error")):
                raise
            return ended

    def _is_for_pillow(self) -> bool:
        """The TIFFs that this libvips misreads or lacks a codec for. Pillow is right about them only at 8 bits."""
        compression, colours = (self.tags.get(tag) for tag in (Base.Compression, Base.PhotometricInterpretation))
        if compression not in _LZMA_AND_ZSTD and (colours not in _YCBCR_AND_LAB or compression == _TIFF_JPEG):
            return False
        if np.max(self.tags.get(Base.BitsPerSample, 8)) > 8 or self.tags.get(Base.PlanarConfiguration, 1) != 1:
            raise ValueError("such a TIFF must have 8 bits; save it as RGB, with LZW, ZIP or no compression")
        return True

    def _vips_format(self) -> str:
        found = pyvips.vips_lib.vips_foreign_find_load_buffer(self.data, len(self.data))
        loader = pyvips.ffi.string(found).decode().lower() if found else ""
        if name := next((name for name in _VIPS_OPTIONS if name in loader), None):
            return name
        pyvips.vips_lib.vips_error_clear()
        raise BadInput(f"{self.path} is truncated, or not an image in a format that fumo reads")

    def _open_with_vips(self, data: bytes | None = None, **options: Any) -> Any:
        options = {"access": "sequential", "fail_on": "error"} | _VIPS_OPTIONS[self.format] | options
        return pyvips.Operation.call(f"{self.format}load_buffer", data or self.data, **options)

    def _count_pages(self) -> int:
        if self._pillow:  # A HEIF file names its main image.
            return 1 if self.format == "heif" else getattr(self._pillow, "n_frames", 1)
        if animation := dict(png.chunks(io.BytesIO(self.data), b"acTL")):
            return int.from_bytes(animation[b"acTL"][:4])
        pages = self._field("n-pages") or 1
        if self.format == "tiff" and pages > 1:  # Editors and scanners append previews.
            further = (self._open_with_vips(page=page).width for page in range(1, min(pages, 16)))
            return 1 if all(2 * width <= self._header.width + 1 for width in further) else pages
        return pages

    def _field(self, name: str, pillow_name: str = "") -> Any:
        if self._pillow:
            return self._pillow.info.get(pillow_name)
        return self._header.get(name) if self._header.get_typeof(name) else None

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except BadInput:
            raise
        except Image.DecompressionBombError:
            raise BadInput(f"{self.path} is over the limit of {MAX_PIXELS // 10**6} megapixels") from None
        except Exception as error:  # No one file may stop a job, whatever it makes a decoder raise.
            raise BadInput(f"cannot decode {self.path}: {self._cause(error)}") from None

    def _cause(self, error: Exception) -> str:
        if not isinstance(error, pyvips.Error | jpeg.LostPixels):
            return str(error).strip().partition("\n")[0] or type(error).__name__
        if self.format == "tiff" and (bits := np.max(self.tags.get(Base.BitsPerSample, 8))) > 8 and bits % 8:
            return f"its samples have {bits} bits; save it with 8 or 16"
        return "it is truncated or damaged"  # libvips keeps one message for all threads, which may be another file's.


def _vips_rgb(image: Any, shrink: int) -> np.ndarray:
    if image.format == "ushort":
        kind = {"rgb16": "srgb", "grey16": "b-w"}.get(image.interpretation, image.interpretation)
        image = image.cast("uchar", shift=True).copy(interpretation=kind)
    if image.interpretation == "cmyk" and not image.get_typeof("icc-profile-data"):
        image = ((255 - image[:3]) * (255 - image[3]) / 255).rint().cast("uchar").copy(interpretation="srgb")
    elif image.interpretation == "cmyk":
        image = image.icc_transform("srgb", embedded=True)
    elif image.interpretation != "srgb":
        image = image.colourspace("srgb")
    if image.bands > 4:
        image = image[:4]
    if shrink > 1:
        image = image.shrink(shrink, shrink)
    return np.frombuffer(image.write_to_memory(), np.uint8).reshape(image.height, image.width, image.bands)


def _pillow_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Converting would clip these to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return image if image.mode == mode else image.convert(mode)
