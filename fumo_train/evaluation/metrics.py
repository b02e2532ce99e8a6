"""The metrics, and PSNR and SSIM of (H, W, 3) uint8 images, as the field computes them."""

import cv2
import numpy as np

METRICS = {"psnr": 2, "ssim": 3, "lpips": 3, "clipiqa": 3, "musiq": 2}  # The decimals that papers give them.
LABELS = {name: name.upper() for name in METRICS} | {"clipiqa": "CLIP-IQA"}
LEARNED, NEED_NO_TARGET, LOWER_IS_BETTER = ("lpips", "clipiqa", "musiq"), {"clipiqa", "musiq"}, {"lpips"}
INPUT = "input"  # The untouched photo, as a method.
IDENTICAL_PSNR = 100.0  # In place of infinity, which would swallow a mean.
SSIM_WINDOW = 7
_STRIP_PIXELS = 2**16  # So that the sums stay in the cache.


def psnr(image: np.ndarray, truth: np.ndarray, per_channel: bool = False) -> float:
    if per_channel:
        return float(np.mean([psnr(*pair) for pair in zip(cv2.split(image), cv2.split(truth), strict=True)]))
    error = cv2.norm(image, truth, cv2.NORM_L2SQR) / image.size
    return min(IDENTICAL_PSNR, float(10 * np.log10(255**2 / error))) if error else IDENTICAL_PSNR


def is_capped(image: np.ndarray, truth: np.ndarray, per_channel: bool) -> bool:
    pairs = zip(cv2.split(image), cv2.split(truth), strict=True) if per_channel else [(image, truth)]
    return any(psnr(*pair) == IDENTICAL_PSNR for pair in pairs)


def ssim(image: np.ndarray, truth: np.ndarray) -> float:
    """scikit-image's default: the mean over all channels and whole 7×7 windows, with sample variances."""
    overlap, (height, width) = SSIM_WINDOW - 1, image.shape[:2]
    rows = max(32, _STRIP_PIXELS // width)
    strips = (slice(top, top + rows + overlap) for top in range(0, height - overlap, rows))
    total = sum(_similarities(image[strip], truth[strip]).sum(dtype=np.float64) for strip in strips)
    return float(total / ((height - overlap) * (width - overlap) * image.shape[2]))


def _similarities(image: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """(H − 6, W − 6, 3) float32. The sums are exact integers, so no variance is lost to rounding."""
    count, margin = SSIM_WINDOW**2, SSIM_WINDOW // 2
    x, y = image.astype(np.int32), truth.astype(np.int32)
    sum_x, sum_y, products, squares = (
        cv2.boxFilter(values, -1, (SSIM_WINDOW,) * 2, normalize=False) for values in (x, y, x * y, x * x + y * y)
    )
    shared, separate = sum_x * sum_y, sum_x * sum_x + sum_y * sum_y

    def ratio(above: np.ndarray, below: np.ndarray, stabiliser: float) -> np.ndarray:
        return (2 * above.astype(np.float32) + stabiliser) / (below.astype(np.float32) + stabiliser)

    luminance = ratio(shared, separate, (0.01 * 255 * count) ** 2)
    structure = ratio(count * products - shared, count * squares - separate, (0.03 * 255) ** 2 * count * (count - 1))
    return (luminance * structure)[margin:-margin, margin:-margin]
