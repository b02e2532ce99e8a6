"""The stores that a run trains from, and what it demands of them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fumo_priors import FumoError, Store, open_store
from fumo_priors.interface import counted


def as_paths(stores: str | Path | Sequence[str | Path]) -> Sequence[str | Path]:
    if not (paths := [stores] if isinstance(stores, str) or not isinstance(stores, Sequence) else stores):
        raise FumoError("Name at least one store.")
    return paths


def open_complete(path: str | Path) -> Store:
    store = open_store(path)
    if store.incomplete or not store.ids:
        raise FumoError(
            f"{path} is incomplete: {counted(store.incomplete, 'sample')} failed or pending (see `fumo inspect`). "
            "Finish `fumo precompute`, or take the failed files out of its source and run it again."
        )
    return store


def require_paired(stores: Sequence[Store]) -> None:
    for store in stores:
        if ids := store.unpaired:
            raise FumoError(f"{store.path} has {counted(len(ids), 'sample')} without a target, such as {ids[0]}.")


def require_extra(stores: Sequence[Store], names: Sequence[str]) -> None:
    for store in stores if names else ():
        counts = store.extra_names
        for name in names:
            if lacking := len(store) - counts.get(name, 0):
                raise FumoError(
                    f"{counted(lacking, 'sample')} of {store.path} have no extra map named {name!r}. "
                    f"Its extra maps are: {', '.join(counts) or 'none'}. The priors are `intensity` and `residual`."
                )


def require_same_priors(stores: Sequence[Store]) -> None:
    first = stores[0]
    for other in stores[1:]:
        if other.scorer_fingerprint != first.scorer_fingerprint:
            raise FumoError(
                f"{first.path} and {other.path} are from different scorers: {first.scorer.model} "
                f"({first.scorer_fingerprint}) and {other.scorer.model} ({other.scorer_fingerprint}). "
                "Make new stores, so that one scorer has made them all."
            )
        if names := [n for n in first.maps.__struct_fields__ if getattr(first.maps, n) != getattr(other.maps, n)]:
            raise FumoError(
                f"{first.path} and {other.path} differ in {', '.join(names)}. Run `fumo precompute` on one with "
                "the other's settings, which repeats no scoring."
            )


def describe_store(store: Store, extra: Sequence[str] = ()) -> dict[str, Any]:
    fingerprints = {"scorer": store.scorer_fingerprint, "maps": store.maps_fingerprint}
    fingerprints |= {"extra": store.extra_fingerprint(extra)} if extra else {}
    return {"name": store.path.name, **fingerprints, "samples": store.samples_fingerprint, "count": len(store)}


def store_shares(sizes: Sequence[int], weights: Sequence[float]) -> np.ndarray:
    if weights and (len(weights) != len(sizes) or not sum(weights)):
        raise FumoError(f"--weights needs one weight for each of the {len(sizes)} stores, and not all zero.")
    return np.array(weights or sizes) / sum(weights or sizes)
