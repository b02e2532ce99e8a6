"""What a job will add to a store, said before it starts."""

import math
import shutil
from collections.abc import Iterable

from ..errors import FumoError
from ..images.pixels import fit_short_side
from ..runtime.files import is_remote
from ..runtime.progress import counted, human_bytes, log
from ..store.records import Kind, SampleRow
from ..store.snapshot import Coverage
from .pending import Claims

# Compressed bytes a pixel, as measured on real photos. An extra map is taken for one channel of floats.
_BYTES: dict[Kind, float] = {"images": 1.75, "lowpass": 0.5, "intensity": 0.2, "extra": 3.5}
_LEVELS, _PER_LEVEL = 5, 1.33  # The blurred image takes that at these levels, and this much more for each one fewer.
_SMOOTHING = 0.2  # Enlarging the sides by a factor lowers the bytes a pixel by this power of it.


def check_space(coverage: Coverage, samples: Iterable[SampleRow]) -> int:
    """Refuse if the disk cannot hold what these samples lack. Gives their number."""
    claims, side = Claims(coverage), coverage.root.maps.size
    rates = _BYTES | {"lowpass": _BYTES["lowpass"] * _PER_LEVEL ** (_LEVELS - coverage.root.maps.residual_levels)}
    count, needed, enlarged, for_enlarging = 0, 0.0, 0, 0.0
    for sample in samples:
        needs = claims.first_to_need(sample)
        at_own_size = math.prod(sample.shape) * sum(rates[kind] for kind, _ in needs)
        factor = min(fit_short_side(sample.shape, side)) / min(sample.shape)
        size = at_own_size * factor ** (2 - _SMOOTHING * (factor > 1))
        count, needed = count + 1, needed + size
        if factor > 1 and ("images", sample.mixed) in needs:
            enlarged, for_enlarging = enlarged + 1, for_enlarging + size - at_own_size
    free = math.inf if is_remote(coverage.path) else shutil.disk_usage(coverage.path).free
    message = f"The maps and images of {counted(count, 'sample')} will take about {human_bytes(needed)}"
    if needed > free:
        raise FumoError(
            f"{message}, and {coverage.path} has {human_bytes(free)} free. Make room, use a smaller --size, "
            "or start with --only scores."
        )
    if enlarged:
        log.info(
            f"{message}. That enlarges {counted(enlarged, 'photo')} to short side {side}, so that training can crop "
            f"them at that size. With --size native, they would take {human_bytes(for_enlarging)} less."
        )
    elif count:
        log.info(f"{message}.")
    return count
