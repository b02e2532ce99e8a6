"""Stand-ins for the paths of local models, so that a run which is sent to others gives no path away.

The path itself is remembered for this user on this machine, where the run then finds its models as before.
"""

import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from platformdirs import user_state_path

from ..errors import FumoError
from .files import write_whole

_PATH_KEYS = ("model", "base", "vgg", "backbone")
_STAND_IN = re.compile(r"local-([0-9a-f]{16})/(.*)")


def hide_paths(record: Any) -> Any:
    """A copy of a JSON record with a stand-in for each absolute path."""
    return _map_paths(record, _stand_in)


def restore_paths(record: Any) -> Any:
    """The reverse, for the stand-ins that were made on this machine."""
    return _map_paths(record, _path_of)


def is_stand_in(name: object) -> bool:
    return isinstance(name, str) and bool(_STAND_IN.fullmatch(name))


def require_path(name: str, setting: str) -> None:
    if is_stand_in(name):
        raise FumoError(f"This run used {PurePath(name).name} from another machine's disk. Give its path as {setting}.")


def _map_paths(record: Any, change: Callable[[str], str]) -> Any:
    if not isinstance(record, dict):
        return record
    return {
        key: change(value) if key in _PATH_KEYS and isinstance(value, str) else _map_paths(value, change)
        for key, value in record.items()
    }


def _stand_in(name: str) -> str:
    if not PurePath(name).is_absolute():
        return name
    key = hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
    with suppress(OSError):  # With no home to write to, the path has to be given again.
        if not _note(key).exists():
            write_whole(_note(key), os.fsencode(name))
    return f"local-{key}/{PurePath(name).name}"


def _path_of(name: str) -> str:
    if match := _STAND_IN.fullmatch(name):
        with suppress(OSError):
            return os.fsdecode(_note(match[1]).read_bytes())
    return name


def _note(key: str) -> Path:
    return user_state_path("fumo") / "paths" / key
