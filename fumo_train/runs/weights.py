"""Whatever names trained weights: a run, one of its files, a hub id, or what a method's authors have published."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fumo_priors import FumoError
from fumo_priors.interface import LATEST, LIGHT, combine, files_digest, local_weights, weights_file, weights_hash
from fumo_priors.interface.models import papers_priors

from ..methods.base import Method
from ..methods.published import Published
from ..methods.registry import find_method, our_methods
from ..settings import as_tables, settings_type
from .checkpoint import load_method
from .description import Description, describe


@dataclass
class Weights:
    name: str  # With no path in it.
    path: Path  # A run's weights file, or the published file or folder.
    description: Description
    published: Published | None = None

    def __str__(self) -> str:
        if self.path in (one.shipped for one in our_methods()):
            return "fumo's light remover"
        step = f"step {self.description.step:,} of {self.description.loop.steps:,}"
        return f"{self.path} ({self.description.kind}, {'as its authors published it' if self.published else step})"

    @cached_property
    def hash(self) -> str:
        return files_digest(self.published.files) if self.published else weights_hash(self.path)

    def load(self, method_type: type[Method] | None = None) -> Method:
        """Its method, with the trained network."""
        method_type = method_type or find_method(self.description.kind)
        if not self.published:
            return load_method(self.path, method_type)
        method = method_type(combine(settings_type(method_type.name, method_type.Settings), self.description.settings))
        method.network = self.published.load()
        return method


def open_weights(name: str | Path | None, kind: str | None = None, option: str = "") -> Weights:
    """`kind` is the method that they must be for, as `option` demands. No `name` means the shipped ones."""
    shipped = [one.shipped for one in our_methods() if one.shipped and kind in (None, one.name)]
    if name == LIGHT and shipped and Path(LIGHT, LATEST).exists():
        raise FumoError("`light` names both fumo's own weights and a run here. Write ./light, or rename that run.")
    if name is None or (name == LIGHT and shipped):
        return Weights(LIGHT, shipped[0], describe(shipped[0]))
    path = local_weights(name)
    label = path.name if Path(name).exists() or str(name).startswith("~") else str(name)
    # A second stage comes first, as it holds the first.
    for method_type in sorted(our_methods(), key=lambda method: (method.name != kind, not method.first_stage)):
        if published := method_type.published(path):
            weights = Weights(label, path, _describe_published(method_type, published), published)
            break
    else:
        file = weights_file(path)
        label = label if path.is_dir() else file.parent.name + f"/{file.name}" * (file.name != LATEST)
        weights = Weights(label, file, describe(file))
    if kind and weights.description.kind != kind:
        raise FumoError(f"{option} needs a {kind} run, and {name} is a {weights.description.kind} run.")
    return weights


def _describe_published(method_type: type[Method], published: Published) -> Description:
    name = method_type.name
    settings = combine(
        settings_type(name, method_type.Settings), method_type.presets["paper"], {name: published.settings}
    )
    scorer, maps = papers_priors(published.maps)
    return Description(
        kind=name,
        preset="paper",
        settings=as_tables(settings),
        stores=[],
        validation_store=None,
        scorer=scorer,
        maps=maps,
    )
