"""How vision-language models differ. A family is a `model_type`, or a name where only that is known."""

import re
from typing import Any

from ...settings import Shape


def side_multiple(family: str) -> int:
    """The pixels along the side of one image token."""
    return 32 if re.search(r"qwen3", family, re.IGNORECASE) else 28


def box_extent(family: str, seen: Shape) -> Shape:
    """Qwen2.5-VL gives boxes in pixels of the image that it saw; Qwen2-VL and Qwen3-VL in thousandths."""
    return (1000, 1000) if re.search(r"qwen2[-_]vl|qwen3", family, re.IGNORECASE) else seen


def processor_options(family: str) -> dict[str, Any]:
    """SmolVLM would otherwise enlarge each patch and split it into 17 images."""
    return {"do_image_splitting": False} if re.search(r"idefics3|smolvlm", family, re.IGNORECASE) else {}
