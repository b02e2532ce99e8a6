"""Any supported file as upright 8-bit RGB, and resizing and encoding it."""

import hashlib
import stat
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from ..errors import BadInput
from ..settings import Shape
from .decoder import Picture

MAX_FILE_BYTES = 2 * 10**9
MAX_ENLARGED_PIXELS = 24_000_000  # At short side 768, a strip 40 times as long as it is wide.
_SHRINK_EARLY_PIXELS = 40_000_000
_SCALE_MARGIN = 1.25


def content_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def read_bytes(path: str | Path, expected_hash: str | None = None) -> bytes:
    try:
        status = (file := Path(path)).stat()
        if not stat.S_ISREG(status.st_mode):  # Opening a pipe would wait for ever.
            raise BadInput(f"{path} is not a file")
        if status.st_size > MAX_FILE_BYTES:
            raise BadInput(f"{path} is over the limit of {MAX_FILE_BYTES // 10**9} GB")
        data = file.read_bytes()
    except FileNotFoundError:
        raise BadInput(f"{path} is missing") from None
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    if expected_hash and content_hash(data) != expected_hash:
        raise BadInput(f"{path} has changed since it was listed; run the command again")
    return data


def open_picture(path: str | Path, expected_hash: str | None = None) -> Picture:
    return Picture(read_bytes(path, expected_hash), path)


def read_image(path: str | Path, expected_hash: str | None = None, size: Shape | None = None) -> np.ndarray:
    """(H, W, 3) uint8 RGB, upright, at `size` (height, width) if given. Alpha is dropped."""
    return decode(open_picture(path, expected_hash), size)


def decode(picture: Picture, size: Shape | None = None, quickly: bool = False) -> np.ndarray:
    """`read_image` for a file that is already open. `quickly` lets a large JPEG be decoded at a reduced scale."""
    (height, width), shrink, scale = picture.shape, 1, 1
    if size and quickly and picture.format == "jpeg":
        # The scale must cut no pixel off, and leave enough for the last resizing to average out its aliasing.
        fitting = (n for n in (8, 4, 2) if height % n == width % n == 0 and height >= _SCALE_MARGIN * n * size[0])
        scale = next(fitting, 1)
        height, width = height // scale, width // scale
    if size and height * width > _SHRINK_EARLY_PIXELS:  # So that the whole photo is never in memory.
        shrink = max(1, min(height // size[0], width // size[1]) // 2)
    pixels = upright(picture.pixels(shrink, scale)[..., :3], picture.orientation)
    return resize(pixels, size) if size else pixels


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """(H, W, ...) turned as an EXIF orientation says."""
    pixels = np.ascontiguousarray(pixels)
    if orientation > 4:
        pixels = cv2.transpose(pixels)
    flip = (None, 1, -1, 0)[(orientation - 1) % 4]
    return pixels if flip is None else cv2.flip(pixels, flip)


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


def fit_long_side(shape: Shape, long_side: int) -> Shape:
    """Rounded down, as the FUMO authors' code does."""
    height, width = (max(1, side * long_side // max(shape)) for side in shape)
    return height, width


def resample(image: np.ndarray, size: Shape, kernel: Image.Resampling) -> np.ndarray:
    """uint8 at `size` (height, width) by Pillow, for matching other people's code."""
    return np.asarray(Image.fromarray(image).resize(size[::-1], kernel))


def resize(image: np.ndarray, size: Shape) -> np.ndarray:
    """(H, W) or (H, W, C) at `size` (height, width): area averages going down, bicubic going up."""
    if image.shape[:2] == size:
        return image
    shrinking = size[0] * size[1] < image.shape[0] * image.shape[1]
    return cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA if shrinking else cv2.INTER_CUBIC)


def encode(image: np.ndarray, suffix: str = ".png", quality: int = 90) -> bytes:
    """A file's bytes for (H, W, 3 or 4) uint8 RGB(A) or (H, W) uint8 grey. `quality` applies to `.jpg`."""
    options = [cv2.IMWRITE_JPEG_QUALITY, quality] if suffix == ".jpg" else []
    if image.ndim == 3:
        image = cv2.cvtColor(image, cv2.COLOR_RGB2BGR if image.shape[2] == 3 else cv2.COLOR_RGBA2BGRA)
    return bytes(cv2.imencode(suffix, image, options)[1])
