"""PSNR and SSIM of (H, W, 3) uint8 images, as the field computes them."""

import cv2
import numpy as np

IDENTICAL_PSNR = 100.0  # In place of infinity, which would swallow a mean.
SSIM_WINDOW = 7


def psnr(image: np.ndarray, truth: np.ndarray, per_channel: bool = False) -> float:
    if per_channel:
        return float(np.mean([psnr(*pair) for pair in zip(cv2.split(image), cv2.split(truth), strict=True)]))
    error = cv2.norm(image, truth, cv2.NORM_L2SQR) / image.size
    return min(IDENTICAL_PSNR, float(10 * np.log10(255**2 / error))) if error else IDENTICAL_PSNR


def ssim(image: np.ndarray, truth: np.ndarray) -> float:
    """scikit-image's default, which is the mean over the channels."""
    from skimage.metrics import structural_similarity

    return float(structural_similarity(image, truth, channel_axis=2, data_range=255))
