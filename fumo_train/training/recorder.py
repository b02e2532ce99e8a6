"""The main process's duties in a run: progress, logs, validation and checkpoints."""

import json
import os
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from fumo_priors.interface import LATEST, encode, exists, log, progress_bar, remove_partial_files, write_whole

from ..inference.restore import evaluating
from ..runs.checkpoint import Checkpoints, optimiser_state
from ..runs.description import Description
from .stepper import Stepper
from .validation import validate_removal

_LOG_EVERY = 20


class Recorder:
    def __init__(self, stepper: Stepper, description: Description, run: Path) -> None:
        self.stepper, self.method, self.description, self.run = stepper, stepper.method, description, run
        remove_partial_files(run)  # Checkpoints that a crash cut short.
        description.model = self.method.network_config()
        self.checkpoints = Checkpoints(self.method.network, description, run)
        self.board = SummaryWriter(str(run / "logs"), purge_step=description.step + 1)
        self.bar = progress_bar(f"Training {description.kind}", self.method.loop.steps, "step", done=description.step)
        self.recent: list[dict[str, float]] = []

    def record(self, losses: dict[str, float] | None, stopping: bool) -> None:
        description, settings = self.description, self.method.loop
        step, is_last = description.step, description.step == settings.steps
        description.model, description.validation = self.method.network_config(), {}
        self.recent += [losses] if losses else []
        self.bar.update()
        if self.recent and (step % _LOG_EVERY == 0 or is_last):
            means = {name: sum(one[name] for one in self.recent) / len(self.recent) for name in self.recent[0]}
            self.recent = []
            self.bar.set_postfix(means, refresh=False)
            self._log("loss", means)
            self._log("schedule", self.stepper.schedule)
        try:
            is_best = (step % settings.validate_every == 0 or is_last) and self._validate()
        except Exception:
            self._save(is_best=False)
            log.warning(f"Validation failed. {self.run} is saved at step {step:,}.")
            raise
        if stopping:
            self._save(is_best, outlive="TORCHELASTIC_RUN_ID" in os.environ)
        elif is_last or self._is_due() or (is_best and not exists(self.run / LATEST)):
            self._save(is_best)
        elif is_best:
            self.checkpoints.save_best()

    def close(self) -> None:
        self.bar.close()
        self.board.close()

    def _is_due(self) -> bool:
        if every := self.method.loop.checkpoint_every:
            return self.description.step % every == 0 or bool(self.description.validation)
        return self.checkpoints.is_affordable()

    def _save(self, is_best: bool, outlive: bool = False) -> None:
        self.checkpoints.save(optimiser_state(self.stepper.optimisers, self.method.discriminator), is_best, outlive)

    def _log(self, group: str, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.board.add_scalar(f"{group}/{name}", value, self.description.step)

    def _validate(self) -> bool:
        """Whether these are the best weights so far."""
        description, method, step = self.description, self.method, self.description.step
        if method.removes and not method.held_out:
            return False
        with evaluating(method):
            figures, picture = validate_removal(method) if method.removes else method.validate()
        description.validation = figures
        log.info(f"Step {step}: " + ", ".join(f"{name} {value:.3f}" for name, value in figures.items()))
        write_whole(self.run / f"validation/{step:07}.json", json.dumps(figures).encode())
        self._log("validation", figures)
        if picture is not None:
            write_whole(self.run / f"validation/{step:07}.png", encode(picture))
            self.board.add_image("validation", picture, step, dataformats="HWC")
        is_best = description.best is None or figures[method.best_by] > description.best
        description.best = figures[method.best_by] if is_best else description.best
        return is_best
