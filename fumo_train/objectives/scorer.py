"""Fitting the light scorer's head to a teacher's patch scores, on cached backbone features."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from fumo_priors.errors import FumoError
from fumo_priors.evidence import NOT_ASKED, Evidence
from fumo_priors.files import write_whole
from fumo_priors.maps import boosted_patch_scores, intensity_map
from fumo_priors.measure import agreement_cells
from fumo_priors.patches import expected_scores, logits_of, patch_means, spread_over_labels
from fumo_priors.progress import counted, log, progress_bar
from fumo_priors.report.agreement import agreements, spearman
from fumo_priors.scenes import scene_labels, shown_in
from fumo_priors.scorers.backbone import Backbone
from fumo_priors.scorers.identity import pin_revision
from fumo_priors.scorers.light import Head, HeadConfig, load_backbone, pool_to_patches
from fumo_priors.settings import fingerprint
from fumo_priors.splits import hold_out
from fumo_priors.store.reader import Sample, Store
from fumo_priors.store.records import SampleRow

from ..augment import Example
from ..data import Batch, store_shares
from ..settings import TrainSettings
from . import Objective, Validation

_CLEAN_EVERY = 6  # One pair in this many also shows its target, as a photo with no reflection.


@dataclass
class Lesson:
    """A photo, and the (rows, columns) scores in [1, 5] that its patches should get."""

    store: Store
    row: SampleRow
    is_clean: bool = False
    scores: np.ndarray | None = None

    @property
    def content(self) -> str:
        return self.row.target if self.is_clean else self.row.mixed

    def sample(self) -> Sample:
        return self.store[self.row.id]


def plan_lessons(
    stores: Sequence[Store], held_out: Store | None, settings: TrainSettings
) -> tuple[list[Lesson], list[Lesson]]:
    """The training lessons, and those from other scenes to validate on."""
    rng = np.random.default_rng(settings.train.seed)

    def at_most(lessons: list[Lesson], count: int) -> list[Lesson]:
        return [lessons[index] for index in sorted(rng.permutation(len(lessons))[:count])]

    training = [Lesson(store, row) for store in stores for row in store.contents.complete]
    if held_out:
        validation = [Lesson(held_out, row) for row in held_out.contents.complete]
    else:
        scenes = scene_labels([one for store in stores for one in shown_in(store.contents)])
        held = hold_out(scenes, settings.scorer.holdout, settings.train.seed)
        validation = [training[index] for index in sorted(held)]
        training = [lesson for index, lesson in enumerate(training) if index not in held]
    if len(training) > settings.scorer.most_samples:
        log.info(f"Using {settings.scorer.most_samples:,} of {len(training):,} samples; see `most_samples`.")
    training = at_most(training, settings.scorer.most_samples)
    validation = at_most(validation, settings.train.validate_samples)
    if settings.scorer.teacher == "truth":
        for lessons in (training, validation):
            chosen = [lesson for lesson in lessons if int(lesson.row.mixed, 16) % _CLEAN_EVERY == 0]
            lessons += [Lesson(lesson.store, lesson.row, is_clean=True) for lesson in chosen]
    return training, validation


class ScorerObjective(Objective):
    best_by = "teacher_correlation"

    def __init__(
        self, head: Head, stores: Sequence[Store], held_out: Store | None, settings: TrainSettings, cache: Path
    ) -> None:
        super().__init__()
        self.model, self.settings, self.cache = head, settings, cache
        self.training_lessons, self.validation_lessons = plan_lessons(stores, held_out, settings)
        groups = [[lesson for lesson in self.training_lessons if lesson.store is store] for store in stores]
        shares = store_shares([len(group) for group in groups], settings.data.weights)
        self.groups = [group for group in groups if group]
        self.shares = shares[[bool(group) for group in groups]]
        if not self.shares.any():
            raise FumoError("Every store with a weight has been held out whole. Give more scenes, or --validate.")
        self.shares /= self.shares.sum()

    def prepare(self, backbone: Backbone) -> None:
        """Ask the teacher, and run the backbone once on each photo that is not cached yet."""
        lessons = self.training_lessons + self.validation_lessons
        log.info(f"Teacher: {self.settings.scorer.teacher}; {counted(len(self.validation_lessons), 'photo')} held out.")
        for lesson in progress_bar("Features", over=lessons):
            sample = lesson.sample()
            lesson.scores = self._teach(lesson, sample)
            if not (path := self.cache / f"{lesson.content}.npy").exists():
                file = io.BytesIO()
                np.save(file, backbone(sample.target if lesson.is_clean else sample.mixed).half().cpu().numpy())
                write_whole(path, file.getvalue())

    def example(self, index: int) -> Example:
        rng = np.random.default_rng([self.settings.train.seed, index])
        group = self.groups[rng.choice(len(self.groups), p=self.shares)]
        lesson = group[rng.integers(len(group))]
        assert lesson.scores is not None
        return {
            "features": self._features(lesson),
            "labels": spread_over_labels(lesson.scores),
            "geometry": np.array([*lesson.row.shape, lesson.sample().patch]),
        }

    def forward(self, batch: Batch, step: int) -> dict[str, Tensor]:
        features = batch["features"]
        if isinstance(features, list):
            cells = [self.model(one.float()[None])[0] for one in features]
        else:
            cells = self.model(features.float())
        entropies, errors = [], []
        for ours, labels, (height, width, patch) in zip(
            cells, batch["labels"], batch["geometry"].tolist(), strict=True
        ):
            predicted = pool_to_patches(ours, (height, width), patch)
            entropies.append(-(labels * predicted.clamp(min=1e-9).log()).sum(-1).mean())
            errors.append(((predicted - labels) * torch.arange(5, device=labels.device)).sum(-1).abs().mean())
        return {"labels": torch.stack(entropies), "score": torch.stack(errors)}

    @torch.no_grad()
    def validate(self) -> Validation:
        device = self.model.labels.weight.device
        ours, theirs, cells, intensities = [], [], [], {False: list[float](), True: list[float]()}
        for lesson in self.validation_lessons:
            sample = lesson.sample()
            rated = self.model(torch.from_numpy(self._features(lesson)).to(device).float()[None])[0]
            logits = logits_of(pool_to_patches(rated, sample.source_shape, sample.patch).cpu().numpy())
            photo = sample.target if lesson.is_clean and sample.target is not None else sample.mixed
            intensity = intensity_map(
                photo, Evidence(sample.source_shape, sample.patch, logits, NOT_ASKED), lesson.store.maps
            )
            intensities[lesson.is_clean].append(float(intensity.mean()))
            if not lesson.is_clean:
                ours.append(expected_scores(logits, 1).ravel())
                theirs.append(np.ravel(lesson.scores))  # type: ignore[arg-type]
                cells += [] if sample.target is None else [agreement_cells(255 * intensity, photo, sample.target)]
        predicted, taught = np.concatenate(ours), np.concatenate(theirs)
        agreement, brightness, _ = agreements(cells)
        figures = {
            "teacher_correlation": float(np.nan_to_num(spearman(predicted, taught))),
            "teacher_error": float(np.abs(predicted - taught).mean()),
            "agreement": agreement.pooled,
            "agreement_within_image": agreement.within_image,
            "brightness_agreement": brightness.pooled,
            "mixed_intensity": float(np.mean(intensities[False])),
            "clean_intensity": float(np.mean(intensities[True])) if intensities[True] else None,
        }
        return {name: value for name, value in figures.items() if value is not None}, None

    def _features(self, lesson: Lesson) -> np.ndarray:
        return np.load(self.cache / f"{lesson.content}.npy")

    def _teach(self, lesson: Lesson, sample: Sample) -> np.ndarray:
        if self.settings.scorer.teacher == "evidence":
            return boosted_patch_scores(sample.evidence, lesson.store.maps) if sample.evidence else sample.scores
        difference = cv2.absdiff(sample.target if lesson.is_clean else sample.mixed, sample.target)
        grey = cv2.transform(difference.astype(np.float32), np.full((1, 3), 1 / (3 * 255)))
        means = patch_means(grey.reshape(sample.shape), sample.source_shape, sample.patch)
        return np.clip(1 + 4 * means / self.settings.scorer.critical_difference, 1, 5)


def scorer_objective(
    head: Head | None, stores: Sequence[Store], held_out: Store | None, settings: TrainSettings, cache: Path
) -> ScorerObjective:
    """Ready to train, on a new head unless one is given."""
    wanted = settings.scorer
    name = str(Path(wanted.backbone).resolve()) if Path(wanted.backbone).is_dir() else wanted.backbone
    revision = head.config.revision if head else pin_revision(name, wanted.revision)
    source = (name, revision, wanted.layers, wanted.tokens)
    backbone = load_backbone(*source)
    head = head or Head(HeadConfig(*source, backbone.channels, wanted.width, wanted.dilations))
    cache /= fingerprint(source, [store.maps.size for store in stores])
    objective = ScorerObjective(head, stores, held_out, settings, cache)
    objective.prepare(backbone)
    return objective
