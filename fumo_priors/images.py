"""The one image decoder: any supported file to upright 8-bit RGB."""

import hashlib
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import cv2
import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from .errors import BadInput
from .patches import Shape

MAX_PIXELS = 200_000_000
MAX_ENLARGED_PIXELS = 24_000_000  # At short side 768, a strip 40 times as long as it is wide.
_SHRINK_EARLY_PIXELS = 40_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "HEIF")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

pillow_heif.register_heif_opener()
# Pillow's own limit is lower than ours, and would refuse a 200-megapixel phone photo.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", f"Image size .* exceeds limit of {MAX_PIXELS} ")  # We refuse those.


def content_hash(file: IO[bytes]) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()[:32]  # type: ignore[call-overload]


def read_bytes(path: str | Path, expected_hash: str | None = None) -> bytes:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    if expected_hash and content_hash(io.BytesIO(data)) != expected_hash:
        raise BadInput(f"{path} has changed since it was listed; run precompute again")
    return data


def read_image(path: str | Path, expected_hash: str | None = None, size: Shape | None = None) -> np.ndarray:
    """(H, W, 3) uint8 RGB, upright, at `size` (height, width) if given. Alpha is dropped."""
    with _opened(io.BytesIO(read_bytes(path, expected_hash)), path) as opened:
        orientation = _orientation(opened)
        image = _to_rgb(opened)
        if size and image.width * image.height > max(_SHRINK_EARLY_PIXELS, size[0] * size[1]):
            # Turning it, or handing it to NumPy, would each copy the whole photo.
            image = image.resize(size if orientation > 4 else size[::-1], Image.Resampling.BOX)
        pixels = np.asarray(image.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else image)
    return resize(pixels, size) if size else pixels


def read_shape(file: IO[bytes], path: str | Path) -> Shape:
    """The upright (height, width), from the header alone."""
    with _opened(file, path) as image:
        return image.size if _orientation(image) > 4 else image.size[::-1]


def colour_profile(path: str | Path) -> bytes | None:
    """The ICC profile that `read_image`'s pixels are in, if the file has one for RGB."""
    with Path(path).open("rb") as file, _opened(file, path) as image:
        profile = image.info.get("icc_profile")
    return profile if profile and profile[16:20] == b"RGB " else None


def is_plain(path: str | Path) -> bool:
    """Whether a naive reader gets the same pixels from this file as `read_image` does."""
    with Path(path).open("rb") as file, _opened(file, path) as image:
        return image.format in ("JPEG", "PNG", "BMP") and image.mode == "RGB" and _orientation(image) == 1


def fit_short_side(shape: Shape, short_side: int | str) -> Shape:
    """The (height, width) with that short side and the same proportions; `native` changes nothing."""
    if isinstance(short_side, str):
        return shape
    height, width = (round(side * short_side / min(shape)) for side in shape)
    if height * width > max(MAX_ENLARGED_PIXELS, 4 * short_side**2, shape[0] * shape[1]):
        raise BadInput(
            f"a {shape[1]}×{shape[0]} strip would grow to {width}×{height} at short side {short_side}; "
            "use a smaller --size or --size native"
        )
    return height, width


def resize(image: np.ndarray, size: Shape) -> np.ndarray:
    """(H, W) or (H, W, C) at `size` (height, width): area averages going down, bicubic going up."""
    if image.shape[:2] == size:
        return image
    shrinking = size[0] * size[1] < image.shape[0] * image.shape[1]
    return cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA if shrinking else cv2.INTER_CUBIC)


def encode(image: np.ndarray, suffix: str = ".png", quality: int = 90) -> bytes:
    """A file's bytes for (H, W, 3) uint8 RGB or (H, W) uint8 grey. `quality` applies to `.jpg`."""
    options = [cv2.IMWRITE_JPEG_QUALITY, quality] if suffix == ".jpg" else []
    pixels = cv2.cvtColor(image, cv2.COLOR_RGB2BGR) if image.ndim == 3 else image
    return bytes(cv2.imencode(suffix, pixels, options)[1])


@contextmanager
def _opened(file: IO[bytes], path: str | Path) -> Iterator[Image.Image]:
    too_large = BadInput(f"{path} is over the limit of {MAX_PIXELS // 10**6} megapixels")
    try:
        with Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise BadInput(f"{path} is truncated, or not a JPEG, PNG, WebP, TIFF, BMP or HEIC image") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, ImageCms.PyCMSError) as error:
        raise BadInput(f"cannot decode {path}: {str(error).strip()}") from None


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself.
        return 1
    # The base method, because PNG's own decodes every pixel in search of a late EXIF chunk.
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    return int(orientation) if orientation in _UPRIGHT else 1


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Converting would clip these to white.
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
    if image.mode in ("I", "F"):
        raise ValueError("32-bit pixels have no agreed white level; save it with 8 or 16 bits")
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    image.info.pop("transparency", None)
    return image if image.mode == "RGB" else image.convert("RGB")
