"""Reading parts back, to find damage that their files' sizes do not show."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..errors import DamagedStore
from ..runtime.progress import progress_bar
from .arrays import read_logits, read_stored
from .contents import REPAIR
from .records import EvidenceIndex, Marker, read_record
from .snapshot import Snapshot


def find_damage(snapshot: Snapshot, parts: Collection[Path] | None = None) -> dict[Path, str]:
    """Check every checksum in `parts`, by default all of them. Gives the damaged ones, with the reasons."""

    def check(part: Path) -> str | None:
        try:
            if part.parent == snapshot.evidence_folder:
                if evidence := read_record(part, Marker[EvidenceIndex]):
                    read_logits(str(part), evidence.index.checksum)
            else:
                for stack in snapshot.read_stacks(part):
                    for place in range(len(stack.index.keys)):
                        read_stored(stack.stored(place))
        except DamagedStore as error:
            return str(error).removesuffix(REPAIR).strip()
        return None

    parts = [*snapshot.evidence_parts, *snapshot.map_parts] if parts is None else parts
    with ThreadPoolExecutor(4) as pool:
        reasons = list(progress_bar("Verifying", len(parts), "part", pool.map(check, parts)))
    return {part: reason for part, reason in zip(parts, reasons, strict=True) if reason}
