"""`train scorer`: fitting the light scorer's head to a teacher's patch scores, on cached backbone features."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import numpy as np
import torch
from msgspec import Meta
from msgspec.structs import replace
from torch import Tensor, nn

from fumo_priors import FumoError, Sample, Store
from fumo_priors.interface import Count, Positive, Table, counted, fingerprint, light, log, progress_bar, write_whole
from fumo_priors.interface.datasets import hold_out, scene_labels, shown_in
from fumo_priors.interface.models import kind_of

from ..data.augment import Example
from ..data.loader import Batch
from ..data.stores import require_paired, require_same_priors, store_shares
from ..settings import SHORT_RUN, DataSettings, Depth, Width
from .base import Method, Validation
from .registry import register

_CLEAN_EVERY = 6  # One pair in this many also shows its target, as a photo with no reflection.
_PRESET = {"train": SHORT_RUN | {"steps": 5000, "learning_rate": 2e-3, "weight_decay": 1.0, "validate_samples": 500}}


class HeadSettings(Table, frozen=True):
    teacher: Literal["auto", "evidence", "truth"] = "auto"  # Auto: a large model's evidence, else the truth.
    backbone: str = "facebook/dinov2-small"
    revision: str = "main"
    layers: Annotated[tuple[Depth, ...], Meta(min_length=1, max_length=64)] = (3, 6, 9, 12)
    tokens: Annotated[int, Meta(ge=4, le=4096)] = 400
    width: Width = 96
    dilations: Annotated[tuple[Depth, ...], Meta(max_length=64)] = (1, 3)
    critical_difference: Positive = 1 / 3  # The mean |mixed − target| that the truth teacher scores 5.
    holdout: Annotated[float, Meta(gt=0, lt=1)] = 0.1  # The share of scenes held out, without --validate.
    most_samples: Count = 10_000  # Each takes 1.2 MB of disk while the run lasts.


@dataclass
class LabelledPhoto:
    store: Store
    id: str
    is_clean: bool = False  # Then the photo is the sample's target.
    labels: Any = None  # (rows, columns, 5), once the teacher has been asked.

    def sample(self) -> Sample:
        return self.store[self.id]


@register
class ScorerMethod(Method):
    name, Settings, removes, best_by = "scorer", HeadSettings, False, "teacher_correlation"
    channels_last = uses_all_parameters = True
    presets: ClassVar = {"paper": _PRESET, "small": _PRESET}

    def idle_settings(self, has_validation: bool, has_init: bool) -> dict[str, str]:
        cropping = (f"data.{name}" for name in DataSettings.__struct_fields__ if name != "weights")
        idle = dict.fromkeys(cropping, "a scorer is fitted on whole photos")
        idle |= {"scorer.holdout": "--validate names what is held out"} if has_validation else {}
        is_distilling = self.settings.teacher == "evidence"
        return idle | {"scorer.critical_difference": "it is for the truth teacher"} if is_distilling else idle

    def open(self, stores: list[Store], held_out: Store | None) -> None:
        if self.fresh:
            raise FumoError("A scorer is fitted on stores, and takes no --clean.")
        self.stores, self.held_out, self.example = stores, held_out, self._example
        if self.settings.teacher == "auto":
            teacher = "evidence" if kind_of(stores[0].identity).is_papers_prior else "truth"
            self.settings = replace(self.settings, teacher=teacher)
        require = require_same_priors if self.settings.teacher == "evidence" else require_paired
        require([*stores, held_out] if held_out else stores)
        self.photos, self.validation_photos = self._split()
        groups = [[photo for photo in self.photos if photo.store is store] for store in stores]
        shares = store_shares([len(group) for group in groups], self.data.weights)[[bool(group) for group in groups]]
        if not shares.any():
            raise FumoError("Every store with a weight has been held out whole. Give more scenes, or --validate.")
        self.groups, self.shares = [group for group in groups if group], shares / shares.sum()

    def build(self) -> nn.Module:
        wanted = self.settings
        source = (wanted.backbone, wanted.revision, wanted.layers, wanted.tokens)
        return light.new_head(*source, wanted.width, wanted.dilations)

    def rebuild(self, config: Any) -> nn.Module:
        return light.Head(msgspec.convert(config, light.HeadConfig))

    def prepare(self, cache: Path) -> None:
        """Ask the teacher, and run the backbone once on each photo that is not cached yet."""
        config = self.network.config
        source = (config.backbone, config.revision, config.layers, config.tokens)
        backbone = light.load_backbone(*source)
        self.cache = cache / fingerprint(source, [store.maps.size for store in self.stores])
        log.info(f"Teacher: {self.settings.teacher}; {counted(len(self.validation_photos), 'photo')} held out.")
        for photo in progress_bar("Features", over=self.photos + self.validation_photos):
            sample = photo.sample()
            image = sample.target if photo.is_clean else sample.mixed
            if self.settings.teacher == "evidence":
                photo.labels = light.labels_from_evidence(sample, photo.store.maps)
            else:
                photo.labels = light.labels_from_truth(sample, image, self.settings.critical_difference)
            if not self._features_file(photo).exists():
                np.save(file := io.BytesIO(), backbone(image).half().cpu().numpy())
                write_whole(self._features_file(photo), file.getvalue())

    def forward(self, batch: Batch, step: int) -> dict[str, Tensor]:
        if isinstance(features := batch["features"], list):
            cells = [self.network(one.float()[None])[0] for one in features]
        else:
            cells = self.network(features.float())
        entropies, errors = [], []
        for ours, labels, (*shape, patch) in zip(cells, batch["labels"], batch["geometry"].tolist(), strict=True):
            predicted = light.pool_to_patches(ours, shape, patch)
            entropies.append(-(labels * predicted.clamp(min=1e-9).log()).sum(-1).mean())
            errors.append(((predicted - labels) * torch.arange(5, device=labels.device)).sum(-1).abs().mean())
        return {"labels": torch.stack(entropies), "score": torch.stack(errors)}

    @torch.no_grad()
    def validate(self) -> Validation:
        def answers() -> Iterator[light.Answer]:
            for photo in self.validation_photos:
                sample, features = photo.sample(), torch.from_numpy(np.load(self._features_file(photo)))
                cells = self.network(features.to(self.network.labels.weight)[None])[0]
                patches = light.pool_to_patches(cells, sample.source_shape, sample.patch).cpu().numpy()
                yield light.Answer(sample, photo.is_clean, patches, photo.labels)

        return light.judge(answers(), (self.held_out or self.stores[0]).maps), None

    def _split(self) -> tuple[list[LabelledPhoto], list[LabelledPhoto]]:
        """The photos to train on, and those from other scenes to validate on."""
        rng, most = np.random.default_rng(self.loop.seed), self.settings.most_samples
        training = [LabelledPhoto(store, name) for store in self.stores for name in store.ids]
        if self.held_out:
            validation = [LabelledPhoto(self.held_out, name) for name in self.held_out.ids]
        else:
            scenes = scene_labels([one for store in self.stores for one in shown_in(store.contents)])
            held = hold_out(scenes, self.settings.holdout, self.loop.seed)
            validation = [training[index] for index in sorted(held)]
            training = [photo for index, photo in enumerate(training) if index not in held]
        if len(training) > most:
            log.info(f"Using {most:,} of {len(training):,} samples; see `most_samples`.")
        for photos, count in ((training, most), (validation, self.loop.validate_samples)):
            photos[:] = [photos[index] for index in sorted(rng.permutation(len(photos))[:count])]
            if self.settings.teacher == "truth":
                chosen = [photo for photo in photos if int(photo.sample().hashes[0], 16) % _CLEAN_EVERY == 0]
                photos += [LabelledPhoto(photo.store, photo.id, is_clean=True) for photo in chosen]
        return training, validation

    def _example(self, index: int) -> Example:
        rng = np.random.default_rng([self.loop.seed, index])
        group = self.groups[rng.choice(len(self.groups), p=self.shares)]
        sample = (photo := group[rng.integers(len(group))]).sample()
        geometry = np.array([*sample.source_shape, sample.patch])
        return {"features": np.load(self._features_file(photo)), "labels": photo.labels, "geometry": geometry}

    def _features_file(self, photo: LabelledPhoto) -> Path:
        return self.cache / f"{photo.sample().hashes[photo.is_clean]}.npy"
