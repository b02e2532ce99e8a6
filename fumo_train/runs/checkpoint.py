"""A run's files: its weights, and what is needed to continue it."""

import json
import multiprocessing
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from time import monotonic

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from fumo_priors import FumoError
from fumo_priors.interface import (
    BEST,
    LATEST,
    RUN_FORMAT,
    combine,
    exists,
    first_few,
    flush_to_disk,
    hide_paths,
    lock_of,
    replacing,
)

from ..methods.base import Method, misfits
from ..methods.registry import find_method
from ..settings import settings_type
from .description import RECORD, Description, describe

FROZEN = "frozen.safetensors"
_SHARE_OF_TIME = 0.015
_LEAST_SECONDS = 60
_SAVING = "saving"

State = dict[str, Tensor]
Files = dict[Path, tuple[State, dict[str, str]]]  # Tensors on the CPU, and metadata.


class Checkpoints:
    """Saves a network's frozen parameters once, and the rest at every checkpoint."""

    def __init__(self, network: nn.Module, description: Description, run: Path) -> None:
        self.network, self.description, self.run = network, description, run
        frozen = {name: one for name, one in network.named_parameters(remove_duplicate=False) if not one.requires_grad}
        if description.step:
            with safe_open(run / LATEST, "pt") as latest:
                changing = set(latest.keys())
            if exists(run / BEST):  # It may have been saved after the checkpoint.
                description.best = describe(run / BEST).best
            frozen = {name: one for name, one in frozen.items() if name not in changing}
        else:
            (run / FROZEN).unlink(missing_ok=True)  # From a start that never reached a checkpoint.
            if state := {name: one for name, one in network.state_dict().items() if name in frozen}:
                _save({run / FROZEN: (_apart(state), _metadata(description))})
        self._unchanged = {name: _checksum(one) for name, one in frozen.items()}
        self._affordable_at = monotonic() + _LEAST_SECONDS

    def is_affordable(self) -> bool:
        """Whether enough training has followed the last saves to pay for them."""
        return monotonic() >= self._affordable_at

    def save(self, moments: State, is_best: bool, outlive: bool = False) -> None:
        """Replacing the latest weights commits it, so a crash leaves the old checkpoint or the new.

        With `outlive`, it is finished even if this process is killed meanwhile.
        """
        with self._timed():
            weights, run, current = self._weights(), self.run, optimiser_file(self.run, self.description.step)
            files = {run / LATEST: weights} | ({run / BEST: weights} if is_best else {})
            files[current] = _apart(moments), {"format": str(RUN_FORMAT)}
            outdated = [file for file in run.glob("optimiser-*.safetensors") if file != current]
            (_save_detached if outlive else _save)(files, outdated)
        self._affordable_at = max(self._affordable_at, monotonic() + _LEAST_SECONDS)

    def save_best(self) -> None:
        with self._timed():
            _save({self.run / BEST: self._weights()})

    @contextmanager
    def _timed(self) -> Iterator[None]:
        began = monotonic()
        yield
        self._affordable_at = max(self._affordable_at, began) + (monotonic() - began) / _SHARE_OF_TIME

    def _weights(self) -> tuple[State, dict[str, str]]:
        state = self.network.state_dict()
        # A method may write to frozen parameters itself, as a moving average does.
        self._unchanged = {
            name: old for name, old in self._unchanged.items() if name in state and _checksum(state[name]) == old
        }
        changing = {name: one for name, one in state.items() if name not in self._unchanged}
        return _apart(changing), _metadata(self.description)


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)


def _metadata(description: Description) -> dict[str, str]:
    return {"fumo": json.dumps(hide_paths(msgspec.to_builtins(description)))}


def load_method(file: Path, method_type: type[Method] | None = None) -> Method:
    """A run's method with its trained network. It needs no store, no base and no optimiser."""
    description = describe(file)
    method_type = method_type or find_method(description.kind)
    method = method_type(combine(settings_type(method_type.name, method_type.Settings), description.settings))
    method.network = load_network(method, file)
    return method


def load_network(method: Method, file: Path) -> nn.Module:
    """With the weights in `file`, and the frozen ones beside it."""
    network, frozen = method.rebuild(describe(file).model), file.with_name(FROZEN)
    is_empty = any(parameter.is_meta for parameter in network.parameters())
    try:
        state = (load_file(frozen) if frozen.exists() else {}) | load_file(file)
        network.load_state_dict({name: value.clone() for name, value in state.items()}, assign=is_empty)
    except SafetensorError:
        raise FumoError(f"{file} cannot be loaded: it, or {FROZEN} beside it, is damaged.") from None
    except RuntimeError:
        raise FumoError(
            f"{file} does not fit the network of {method.name}. Either that has changed, or {FROZEN} beside it is "
            f"missing:\n{first_few(misfits(network, state), 5)}"
        ) from None
    return network


def parameters_of(optimiser: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimiser.param_groups for parameter in group["params"]]


def optimiser_file(run: Path, step: int) -> Path:
    return run / f"optimiser-{step}.safetensors"


def optimiser_state(optimisers: list[torch.optim.Optimizer], discriminator: nn.Module | None) -> State:
    state = {f"helpers/{name}": value for name, value in discriminator.state_dict().items()} if discriminator else {}
    for number, optimiser in enumerate(optimisers):
        for index, moments in optimiser.state_dict()["state"].items():
            state |= {f"{number}/{index}/{name}": value for name, value in moments.items()}
    return state


def load_optimisers(optimisers: list[torch.optim.Optimizer], discriminator: nn.Module | None, file: Path) -> None:
    try:
        state = load_file(file)
    except (OSError, SafetensorError):
        raise FumoError(f"{file} is missing or damaged, so this run can be used but not continued.") from None
    if discriminator:
        discriminator.load_state_dict({name: state.pop(f"helpers/{name}") for name in discriminator.state_dict()})
    moments: list[dict[int, dict[str, Tensor]]] = [{} for _ in optimisers]
    parameters = list(map(parameters_of, optimisers))
    for key, value in state.items():
        number, index, name = key.split("/")
        parameter = parameters[int(number)][int(index)]
        # The fused kernel walks memory, so a moment must be laid out like its parameter.
        laid_out = torch.empty_like(parameter).copy_(value) if value.ndim else value.clone()
        moments[int(number)].setdefault(int(index), {})[name] = laid_out
    for optimiser, ours in zip(optimisers, moments, strict=True):
        optimiser.load_state_dict(optimiser.state_dict() | {"state": ours})


def _save(files: Files, outdated: Sequence[Path] = ()) -> None:
    """Write them all, with their metadata, and only then give them their names, the first one last."""
    with ExitStack() as stack:
        for file, (state, metadata) in files.items():
            partial = stack.enter_context(replacing(file))
            partial.touch()
            mode = partial.stat().st_mode  # safetensors would leave the file readable by its owner alone.
            try:
                save_file(state, partial, metadata)
            except SafetensorError as error:
                raise FumoError(f"Cannot write {file}: {error}") from None
            partial.chmod(mode)
            flush_to_disk(partial)
    for file in outdated:
        file.unlink(missing_ok=True)


def _save_detached(files: Files, outdated: Sequence[Path]) -> None:
    """torchrun kills a worker's whole process group 30 s after SIGTERM, and a large checkpoint takes longer."""

    def write() -> None:
        os.setsid()
        with lock_of(next(iter(files)).parent, _SAVING):
            _save(files, outdated)

    writer = multiprocessing.get_context("fork").Process(target=write)
    writer.start()
    writer.join()
    if writer.exitcode:
        raise FumoError("The last checkpoint could not be saved. The run keeps the one before it.")


def wait_for_last_save(run: Path) -> None:
    """A job that is restarted at once may find its predecessor still writing."""
    if exists(run / RECORD) and any(run.glob(f"*{_SAVING}*")):
        with lock_of(run, _SAVING):
            pass


def _apart(state: State) -> State:
    """On the CPU, and with tied weights copied, as safetensors refuses tensors that share memory."""
    apart, seen = {}, set()
    for name, value in state.items():
        value = value.detach().cpu().contiguous()
        apart[name] = value.clone() if value.untyped_storage().data_ptr() in seen else value
        seen.add(value.untyped_storage().data_ptr())
    return apart
