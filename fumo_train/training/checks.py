"""The reasons to refuse a run, all found before any network loads."""

from itertools import zip_longest
from pathlib import Path
from typing import Any

from fumo_priors import FumoError, Store
from fumo_priors.interface import BEST, LATEST, counted, exists, first_few, is_stand_in, is_vacant
from fumo_priors.interface.datasets import find_overlap, shown_in
from fumo_priors.interface.models import kind_of

from ..data.fresh import FreshPairs
from ..runs.description import RECORD, Description, store_label
from ..settings import OPERATIONAL


def require_no_work_in(run: Path) -> None:
    if not is_vacant(run) and not exists(run / RECORD):
        raise FumoError(f"{run} exists and is not a run. Name a new or an empty folder.")
    if saved := [*run.glob(BEST), *run.glob("optimiser-*.safetensors")]:
        raise FumoError(
            f"{run} has {saved[0].name} but no {LATEST}, so it cannot be continued, and starting again would destroy "
            f"what is there. Put {LATEST} back, or name another folder."
        )


def require_papers_prior(store: Store) -> None:
    if not kind_of(store.identity).is_papers_prior:
        raise FumoError(
            f"{store.path} was scored by {store.scorer.model}, which is not the paper's prior. Give --allow-light "
            "to train the paper preset on it all the same, or use --preset small."
        )


def require_no_overlap(stores: list[Store], fresh: FreshPairs | None, held_out: Store) -> None:
    shown = shown_in(held_out.contents)
    training = {str(store.path): shown_in(store.contents) for store in stores}
    for name, theirs in (training | ({"the photos of --clean": fresh.shown} if fresh else {})).items():
        if overlap := find_overlap(shown, theirs):
            lines = [f"{ours} and {one.other}: {one.why}" for ours, one in overlap.items()]
            raise FumoError(
                f"{len(overlap):,} of the {counted(len(shown), 'sample')} in {held_out.path} overlap {name}, so "
                f"validation would flatter the model:\n{first_few(lines, 5)}\n"
                "Split by scene with `fumo manifest --holdout`, or give --allow-overlap."
            )


def require_same_run(run: Path, earlier: Description, now: Description) -> None:
    changes = [
        f"{name} was {value!r} and is now {now.settings[table][name]!r}"
        for table, values in earlier.settings.items()
        for name, value in values.items()
        if now.settings[table][name] != value and f"{table}.{name}" not in OPERATIONAL and not is_stand_in(value)
    ]
    for number, (old, new) in enumerate(zip_longest(earlier.stores, now.stores), 1):
        changes += _store_changes(f"store {number}", old, new)
    changes += _store_changes("the validation store", earlier.validation_store, now.validation_store)
    if now.init and now.init["weights"] != (earlier.init or {}).get("weights"):
        changes.append("it did not start from the weights of --init")
    if earlier.examples_per_step != now.examples_per_step:
        changes.append(
            f"batch × accumulation × processes was {earlier.examples_per_step} and is now {now.examples_per_step}"
        )
    if now.coarse_hash not in (None, earlier.coarse_hash):
        changes.append("the coarse weights have changed")
    if now.loop.steps < earlier.step:
        changes.append(f"it is already at step {earlier.step}")
    if changes:
        raise FumoError(f"{run} cannot be continued: {'; '.join(changes)}. Name another folder for a new run.")


def _store_changes(role: str, old: dict[str, Any] | None, new: dict[str, Any] | None) -> list[str]:
    """A store may be moved and renamed, so only fingerprints count."""
    was, is_now = (store_label(one) if one else "none" for one in (old, new))
    if not (old and new):
        return [f"{role} was {was} and is now {is_now}"] if old or new else []
    differences = {"scorer": "another scorer", "maps": "other map settings", "samples": "other samples"}
    differences["extra"] = "other extra maps"
    why = next((text for key, text in differences.items() if old.get(key) != new.get(key)), None)
    return [f"{role} was {was} and is now {is_now}, with {why}"] if why else []
