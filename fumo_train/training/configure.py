"""A run's settings, from its preset or its own record, a settings file and the command's options."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from fumo_priors import FumoError
from fumo_priors.interface import Tables, announce, changed, combine, read_config, refuse_idle

from ..methods.base import Method
from ..runs.description import Description
from ..settings import LoopSettings, as_tables, settings_type
from .memory import most_examples


class Inputs(NamedTuple):
    """Whether the command names any of these."""

    stores: bool
    clean: bool
    validation: bool


def processes() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def configure(
    method_type: type[Method],
    preset: str,
    earlier: Description | None,
    init: Description | None,
    config: str | Path | Tables | None,
    options: Tables,
    has: Inputs,
) -> Method:
    name, tables = method_type.name, read_config(config)
    if preset not in method_type.presets:
        raise FumoError(f"There is no {preset!r} preset for {name}, which has {' and '.join(method_type.presets)}.")
    given = [option for option, value in options[name].items() if value is not None]
    for option in given:
        if option not in method_type.Settings.__struct_fields__:
            raise FumoError(f"--{option} can have no effect on `train {name}`. Leave it out.")
    if others := [table for table in tables if table not in options and isinstance(tables[table], dict)]:
        raise FumoError(f"[{others[0]}] can have no effect: `train {name}` reads [train], [data] and [{name}].")

    kind, defaults = settings_type(name, method_type.Settings), method_type.presets[preset]
    if earlier:  # An older record lacks the settings that came later.
        earlier.settings = as_tables(combine(kind, earlier.settings))
    elif init and preset != init.preset:
        for key, value in as_tables(defaults).get(name, {}).items():
            if value != (theirs := init.settings[name].get(key)) and key not in {*tables.get(name, ()), *given}:
                raise FumoError(
                    f"`{key}` is {value} in the {preset} preset, and {theirs} in the weights of --init. Leave out "
                    f"--preset, or say which you mean under [{name}]."
                )
    start = earlier.settings if earlier else defaults | ({name: init.settings[name]} if init else {})
    settings = combine(kind, start, tables, options)
    room = most_examples(method_type.memory, preset, settings.data.crop)
    method = method_type(replace(settings, train=_shared_out(settings.train, tables.get("train", {}), earlier, room)))
    idle = {} if settings.data.flip else dict.fromkeys(("data.transpose", "data.upside_down"), "`flip` is false")
    idle |= {} if has.clean else dict.fromkeys(("data.recipe", "data.fresh_share"), "there is no --clean")
    idle |= {} if has.stores else dict.fromkeys(("data.weights", "data.fresh_share"), "there is no store")
    if method_type.forward is not Method.forward and method_type.objective is Method.objective:
        idle["train.compile"] = f"{name} has a `forward` of its own, and no `objective`"
    refuse_idle(changed(settings, combine(kind, start)), idle | method.idle_settings(has.validation, bool(init)))
    announce(changed(settings, combine(kind, defaults)), f"the {preset} preset's")
    return method


def _shared_out(
    loop: LoopSettings, given: dict[str, Any], earlier: Description | None, room: int | None
) -> LoopSettings:
    """Keep the examples in a step the same, however many processes share them. `room` is the most that fit at once."""
    wanted = given.get("examples") or (earlier.examples_per_step if earlier else loop.examples)
    if wanted and room is not None and not given.keys() & {"batch", "accumulation"}:
        # A run never takes more than it had, as the user may have lowered that for a reason.
        each, most = max(1, wanted // processes()), min(room, loop.batch) if earlier else room
        loop = replace(loop, batch=max((batch for batch in range(1, most + 1) if each % batch == 0), default=1))
    at_once, is_free = loop.batch * processes(), "accumulation" not in given
    if not wanted:
        return loop
    if is_free:
        loop = replace(loop, accumulation=max(1, wanted // at_once))
    # More at once than a preset's step is the user's own choice of batch or processes.
    must_match = "examples" in given or (is_free and at_once < wanted)
    if must_match and at_once * loop.accumulation != wanted:
        raise FumoError(
            f"A step has {wanted} examples, which batch {loop.batch} × accumulation {loop.accumulation} × processes "
            f"{processes()} does not give. Change `examples`, `batch` or `accumulation` under [train]."
        )
    return loop
