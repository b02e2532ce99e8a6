import functools
import math
import os
import shutil
import signal
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import FUMO, REPOSITORY, before_step, fumo, launch_two, snapshot, tiny_settings, wait_until, write_toml
from random_diffusion import save_random_alexnet, save_tiny_pipeline
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch._dynamo.testing import CompileCounter

from fumo_priors import FumoError, open_store
from fumo_priors.runtime.weights import weights_hash
from fumo_priors.settings import combine, read_config
from fumo_train import Remover, train
from fumo_train.evaluation.metrics import psnr
from fumo_train.methods.fumo.coarse import Coarse
from fumo_train.methods.registry import find_method
from fumo_train.runs import checkpoint
from fumo_train.runs.description import describe
from fumo_train.settings import settings_type
from fumo_train.training import memory, recorder
from fumo_train.training import train as training
from fumo_train.training.configure import Inputs, configure
from fumo_train.training.stepper import Stepper


def assert_same_tensors(first, second):
    torch.testing.assert_close(load_file(first), load_file(second), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("coarse", {}),
        ("coarse", {"accumulation": 2, "precision": "float32", "gradient_checkpointing": True}),
        ("refine", {"accumulation": 2, "gradient_checkpointing": True}),
        ("ragnet", {"gradient_checkpointing": True}),
    ],
)
def test_stopped_and_resumed_equals_uninterrupted(tmp_path, runs, train_tiny, pairs_store, monkeypatch, kind, settings):
    options = {"config": {"train": settings}, "coarse": runs / "coarse" if kind == "refine" else None}
    train_tiny(kind, tmp_path / "whole", **options)
    for stop, number in ((1, signal.SIGINT), (4, signal.SIGTERM)):
        with monkeypatch.context() as patch:
            before_step(patch, stop, lambda _, number=number: os.kill(os.getpid(), number))
            assert train_tiny(kind, tmp_path / "parts", **options).step == stop
    assert train(kind, pairs_store, (tmp_path / "parts").rename(tmp_path / "moved")).step == 6
    for name in ("latest.safetensors", "optimiser-6.safetensors"):
        assert_same_tensors(tmp_path / "whole" / name, tmp_path / "moved" / name)
    assert len(list((tmp_path / "moved").glob("optimiser-*"))) == 1


def test_two_processes_and_accumulation_match_a_larger_batch(tmp_path, train_tiny, pairs_store):
    exact = {"precision": "float32", "steps": 3, "schedule": "constant", "learning_rate": 1e-5}
    train_tiny("coarse", tmp_path / "one", config={"train": exact | {"batch": 4}})
    train_tiny("coarse", tmp_path / "accumulated", config={"train": exact | {"accumulation": 2}})
    config = write_toml(tmp_path / "c.toml", tiny_settings("coarse", {"train": exact}))
    command = ["train", "coarse", "--priors", pairs_store, "-o", tmp_path / "two", "--preset", "small"]
    assert launch_two(*command, "--config", config).count("saved at step 3") == 1

    # Adam's first moments are averages of the gradients, which show a difference far better than weights do.
    def moments(run):
        state = load_file(tmp_path / run / "optimiser-3.safetensors")
        return torch.cat([state[name].flatten() for name in sorted(state) if name.endswith("exp_avg")])

    for run in ("two", "accumulated"):
        assert (moments(run) - moments("one")).norm() < 1e-4 * moments("one").norm()


def test_sigterm_saves_and_exits(tmp_path, pairs_store):
    config = write_toml(tmp_path / "c.toml", tiny_settings("ragnet", {"train": {"checkpoint_every": 5}}))
    command = ["train", "ragnet", "--priors", pairs_store, pairs_store, "--weights", "1,2", "-o", tmp_path / "run"]
    command += ["--preset", "small", "--config", config, "--steps", "100000", "--validate", pairs_store]
    command += ["--allow-overlap"]
    process = subprocess.Popen([FUMO, *command], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    wait_until((tmp_path / "run/latest.safetensors").exists, process)
    assert "Another fumo command" in fumo(*command, status=2).stderr
    process.terminate()
    output, errors = process.communicate(timeout=60)
    description = describe(tmp_path / "run/latest.safetensors")
    assert process.returncode == 130 and f"saved at step {description.step:,} " in output, errors
    assert len(description.stores) == 2 and description.data.weights == (1, 2)


def test_a_non_finite_loss_leaves_the_last_good_checkpoint(tmp_path, train_tiny, monkeypatch):
    before_step(monkeypatch, 5, lambda stepper: stepper.method.network.control.conv_in.bias.data.fill_(math.nan))
    with pytest.raises(FumoError, match="not finite at step 7, as in 3 of the last 3"):
        train_tiny("coarse", tmp_path, config={"train": {"checkpoint_every": 4}}, steps=20)
    assert describe(tmp_path / "latest.safetensors").step == 4
    assert all(value.isfinite().all() for value in load_file(tmp_path / "latest.safetensors").values())


def test_a_crash_while_saving_leaves_a_checkpoint_that_continues(tmp_path, train_tiny, runs, pairs_store, monkeypatch):
    save_file = checkpoint.save_file

    def fail_on_weights(state, file, metadata):
        save_file(state, file, metadata)
        if "fumo" in metadata:
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        before_step(patch, 4, lambda _: patch.setattr(checkpoint, "save_file", fail_on_weights))
        train_tiny("coarse", tmp_path, config={"train": {"checkpoint_every": 2}}, validate=pairs_store)
    train_tiny("coarse", tmp_path, validate=pairs_store)
    assert_same_tensors(tmp_path / "latest.safetensors", runs / "coarse/latest.safetensors")


def test_a_checkpoint_says_what_it_was_made_from(runs, pairs_store):
    store, description = open_store(pairs_store), describe(runs / "refine/latest.safetensors")
    assert (description.step, description.model["coarse"]["beta"], description.settings["refine"]["width"]) == (
        6,
        0.25,
        8,
    )
    assert (description.stores[0]["maps"], description.scorer.settings) == (store.maps_fingerprint, store.scorer)
    assert description.coarse_hash == weights_hash(runs / "coarse/latest.safetensors")
    assert EventAccumulator(str(runs / "coarse/logs")).Reload().Scalars("schedule/beta")[-1].value == 0.25
    best = describe(runs / "refine/best.safetensors")
    board = EventAccumulator(str(runs / "refine/logs")).Reload()
    assert best.validation["psnr"] == pytest.approx(max(event.value for event in board.Scalars("validation/psnr")))
    assert {"loss/l1", "schedule/learning_rate", "validation/ssim"} <= set(board.Tags()["scalars"]) and board.Tags()[
        "images"
    ] == ["validation"]


def test_a_finished_run_moves_and_loads_alone(runs, tmp_path, pairs_store):
    moved = shutil.copytree(runs / "refine", tmp_path / "moved", ignore=shutil.ignore_patterns("optimiser-*"))
    image = open_store(pairs_store)["blended/0.png"].mixed
    assert (Remover(moved)(image) == Remover(runs / "refine")(image)).all()
    before = snapshot(moved)
    assert train("refine", pairs_store, moved, validate=pairs_store).step == 6 and snapshot(moved) == before
    with pytest.raises(FumoError, match="can be used but not continued"):
        train("refine", pairs_store, moved, validate=pairs_store, steps=7)
    (moved / "frozen.safetensors").unlink()
    with pytest.raises(FumoError, match=r"frozen\.safetensors"):
        Remover(moved)(image)


def test_a_run_is_not_continued_as_something_else(runs, train_tiny, pairs_store):
    for kind, options, message in [
        ("coarse", {"seed": 1}, "seed was 0 and is now 1"),
        ("coarse", {"priors": [pairs_store] * 2}, r"store 2 was none and is now pairs.zarr \(8 samples\)"),
        ("coarse", {"config": {"train": {"batch": 1, "accumulation": 1}}}, "processes was 2 and is now 1"),
        ("coarse", {"steps": 2}, "already at step 6"),
        ("ragnet", {}, "is a coarse run"),
    ]:
        with pytest.raises(FumoError, match=message):
            train_tiny(kind, runs / "coarse", validate=pairs_store, **options)


@pytest.mark.parametrize("kind", ["coarse", "refine", "ragnet"])
def test_the_recipes_are_the_paper_presets(kind):
    recipe = read_config(REPOSITORY / f"manifests/{kind}.toml")
    settings = settings_type(kind, find_method(kind).Settings)
    assert combine(settings, recipe) == combine(settings, find_method(kind).presets["paper"])


def test_more_steps_never_lower_beta(runs, tmp_path, pairs_store, monkeypatch):
    run = shutil.copytree(runs / "coarse", tmp_path / "run")
    before_step(monkeypatch, 7, lambda _: os.kill(os.getpid(), signal.SIGINT))
    regrouped = {"train": {"batch": 1, "accumulation": 2}}
    assert train("coarse", pairs_store, run, validate=pairs_store, steps=100, config=regrouped).step == 7
    assert describe(run / "latest.safetensors").model["beta"] == 0.25


def test_a_start_that_failed_leaves_nothing_in_the_way(tmp_path, train_tiny, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(FumoError, match="Out of GPU memory"):
        before_step(patch, 1, Mock(side_effect=torch.OutOfMemoryError))
        train_tiny("coarse", tmp_path)
    train_tiny("ragnet", tmp_path)
    assert Remover(tmp_path).method.network.multiple == 16


def test_lone_bad_steps_are_skipped_and_counted_and_the_rate_may_change(tmp_path, train_tiny, monkeypatch):
    forward = Coarse.forward

    def bad_at_two(self, batch, step):
        return {name: loss * (math.inf if step == 2 else 1) for name, loss in forward(self, batch, step).items()}

    monkeypatch.setattr(Coarse, "forward", bad_at_two)
    assert train_tiny("coarse", tmp_path).skipped == 1
    assert train_tiny("coarse", tmp_path, steps=7, config={"train": {"learning_rate": 1e-5}}).step == 7
    description = describe(tmp_path / "latest.safetensors")
    assert (description.skipped, description.earlier_rates) == ([2], [(6, 1e-3)])
    assert all(value.isfinite().all() for value in load_file(tmp_path / "latest.safetensors").values())


def test_a_run_that_lost_its_latest_weights_is_not_started_again(runs, tmp_path, train_tiny):
    run = shutil.copytree(runs / "coarse", tmp_path / "run", ignore=shutil.ignore_patterns("latest.*"))
    before = snapshot(run)
    with pytest.raises(FumoError, match=r"best\.safetensors but no latest"):
        train_tiny("coarse", run)
    assert snapshot(run) == before


def test_batch_norm_is_saved_and_validation_leaves_it_alone(tmp_path, train_tiny, pairs_store, monkeypatch):
    monkeypatch.setattr("fumo_train.methods.ragnet.network.sample_norm", torch.nn.BatchNorm2d)
    config = {"ragnet": {"normalised": True}}
    trained = train_tiny("ragnet", tmp_path / "validated", validate=pairs_store, config=config)
    train_tiny("ragnet", tmp_path / "plain", config=config)
    assert_same_tensors(tmp_path / "plain/latest.safetensors", tmp_path / "validated/latest.safetensors")
    remover, store = Remover(tmp_path / "validated"), open_store(pairs_store)
    assert {int(one) for name, one in remover.method.network.named_buffers() if "tracked" in name} == {6}
    scores = [psnr(remover(store[name].mixed), store[name].target) for name in (store.ids[0], store.ids[-1])]
    assert trained.validation["psnr"] == pytest.approx(sum(scores) / 2)


@pytest.mark.parametrize(
    ("processes", "given", "expected"),
    [(1, {}, (1, 4)), (2, {}, (1, 2)), (4, {}, (1, 1)), (1, {"batch": 4}, (4, 1)), (1, {"accumulation": 4}, (1, 4))],
)
def test_the_papers_step_has_four_examples(tmp_path, pairs_store, monkeypatch, processes, given, expected):
    monkeypatch.setattr(training, "_run", started := Mock())
    options = {"allow_light": True, "config": {"train": given, "data": {"crop": 32}}}
    monkeypatch.setenv("WORLD_SIZE", str(processes))
    train("coarse", pairs_store, tmp_path, **options)
    description = started.call_args.args[1]
    assert (description.loop.batch, description.loop.accumulation) == expected
    assert description.examples_per_step == 4
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(FumoError, match="A step has 4 examples"):
        train("coarse", pairs_store, tmp_path, allow_light=True)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("ragnet", {"base": "some/model"}, "--base.* no effect"),
        ("coarse", {"teacher": "truth"}, "--teacher.* no effect"),
        ("coarse", {"config": {"refine": {"l1": 2}}}, "refine. can have no effect"),
        ("coarse", {"config": {"coarse": {"prompt": "x"}}}, "no base model"),
        ("ragnet", {"config": {"ragnet": {"from_input": False}}}, "needs `from_input`"),
        ("ragnet", {"config": {"train": {"batch": 10**7}}}, "<= 4096"),
    ],
)
def test_a_setting_that_cannot_act_is_refused(tmp_path, train_tiny, kind, options, message):
    with pytest.raises(FumoError, match=message):
        train_tiny(kind, tmp_path / "run", **options)


@pytest.mark.parametrize("kind", ["coarse", "refine"])
def test_a_compiled_step_is_one_graph_that_trains_the_same(tmp_path, train_tiny, monkeypatch, kind):
    save_tiny_pipeline(tmp_path / "base")
    save_random_alexnet(tmp_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    options = {"preset": "paper", "allow_light": True, "steps": 3}
    first = {"base": tmp_path / "base"}
    if kind == "refine":
        first = {"coarse": train_tiny("coarse", tmp_path / "coarse", **options | first | {"steps": 1}).run}
    graphs = CompileCounter()  # It traces as inductor would, and then runs the graph as it is.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=graphs, fullgraph=True))
    for name in ("eager", "compiled"):
        config = {"train": {"compile": name == "compiled", "examples": 2}}
        config |= {"refine": {"lpips": 0.25}} if kind == "refine" else {}
        train_tiny(kind, tmp_path / name, config=config, **options, **first)
    assert graphs.frame_count == 1
    eager, compiled = (load_file(tmp_path / name / "latest.safetensors") for name in ("eager", "compiled"))
    torch.testing.assert_close(compiled, eager)


def test_compile_is_refused_where_nothing_would_be_compiled(tmp_path, train_tiny):
    with pytest.raises(FumoError, match=r"compile.*no effect"):
        train_tiny("ragnet", tmp_path, config={"train": {"compile": True}})


@pytest.mark.parametrize("save_seconds", [0.1, 40])
def test_checkpoints_follow_the_clock_and_take_under_two_percent(tmp_path, train_tiny, monkeypatch, save_seconds):
    clock, saves, step, save = [0.0], [], Stepper.step, checkpoint._save

    def slow_step(self, number, passes):
        clock[0] += 100
        return step(self, number, passes) if number == 1 else {}

    def slow_save(*arguments):
        saves.append(clock[0])
        clock[0] += save_seconds
        save(*arguments)

    monkeypatch.setattr(checkpoint, "monotonic", lambda: clock[0])
    monkeypatch.setattr(checkpoint, "_save", slow_save)
    monkeypatch.setattr(Stepper, "step", slow_step)
    train_tiny("ragnet", tmp_path, steps=120)
    assert saves[0] == 100 and max(np.diff(saves)) <= max(101, 70 * save_seconds)
    assert (len(saves) - 1) * save_seconds < 0.02 * clock[0]


def test_best_weights_saved_after_the_last_checkpoint_stay_best(tmp_path, train_tiny, pairs_store, monkeypatch):
    scores = iter([10, 30, 20, 20])
    monkeypatch.setattr(recorder, "validate_removal", lambda method: ({"psnr": next(scores)}, None))
    options = {"config": {"train": {"validate_every": 1}}, "validate": pairs_store}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        before_step(patch, 3, lambda _: 1 / 0)
        train_tiny("ragnet", tmp_path, steps=3, **options)
    assert describe(tmp_path / "latest.safetensors").step == 1
    train_tiny("ragnet", tmp_path, steps=3, **options)
    assert describe(tmp_path / "best.safetensors").validation == {"psnr": 30}


def test_the_save_at_sigterm_outlives_torchruns_kill(tmp_path, pairs_store):
    script, saving = tmp_path / "slow_disk.py", tmp_path / "saving"
    script.write_text(f"""
import os, pathlib, signal, time, fumo_train
from fumo_train.runs import checkpoint
from fumo_train.training.stepper import Stepper

step, flush = Stepper.step, checkpoint.flush_to_disk
Stepper.step = lambda *arguments: os.kill(os.getpid(), signal.SIGTERM) or step(*arguments)
checkpoint.flush_to_disk = lambda file: (pathlib.Path({str(saving)!r}).touch(), time.sleep(1), flush(file))
config = {tiny_settings("ragnet")}
fumo_train.train("ragnet", {str(pairs_store)!r}, {str(tmp_path / "run")!r}, preset="small", config=config)
""")
    worker = subprocess.Popen(
        [sys.executable, script], env=os.environ | {"TORCHELASTIC_RUN_ID": "1"}, start_new_session=True
    )
    wait_until(saving.exists, worker)
    os.killpg(worker.pid, signal.SIGKILL)  # As torchrun does when its 30 s are over.
    assert worker.wait() == -signal.SIGKILL and not (tmp_path / "run/latest.safetensors").exists()
    assert train("ragnet", pairs_store, tmp_path / "run", steps=1).step == 1
    assert len(list((tmp_path / "run/logs").iterdir())) == 1  # It found the step done.


@pytest.mark.parametrize(
    ("kind", "gibibytes", "ranks", "given", "expected"),
    [
        ("coarse", 79.2, 1, {}, (4, 1, False)),
        ("coarse", 79.2, 2, {}, (2, 1, False)),
        ("coarse", 79.2, 1, {"batch": 1}, (1, 4, False)),
        ("coarse", 23.6, 1, {}, (1, 4, False)),
        ("refine", 31.7, 1, {}, (2, 2, False)),
        ("refine", 11.9, 1, {}, (1, 4, True)),
    ],
)
def test_the_papers_step_takes_the_batch_that_fits(monkeypatch, kind, gibibytes, ranks, given, expected):
    monkeypatch.setattr(memory, "gpu_gibibytes", lambda: gibibytes)
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    options = {"train": {}, "data": {}, kind: {}}
    method = configure(find_method(kind), "paper", None, None, {"train": given}, options, Inputs(True, False, False))
    needs_checkpointing = memory.most_examples(method.memory, "paper", method.data.crop) < method.loop.batch
    assert (method.loop.batch, method.loop.accumulation, needs_checkpointing) == expected
