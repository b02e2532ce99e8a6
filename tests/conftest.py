import os

import pytest
import torch
from distributed import LocalCluster
from fake_server import FakeServer
from helpers import photo, save, tiny_settings, with_glare, write_pairs

import fumo_priors
import fumo_train


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the slow tests")


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # Two test processes share the cores.
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="session", autouse=True)
def _own_state_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def scheduler():
    """One real cluster for most tests, since starting one takes longer than the tests do."""
    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        memory_limit=0,
        silence_logs=50,
    ) as cluster:
        yield cluster.scheduler_address


@pytest.fixture(scope="session")
def precompute(scheduler):
    """`precompute` on that cluster, small and with the brightness scorer unless told otherwise."""

    def run(sources, store, **options):
        model = None if options.get("import_priors") else "brightness"
        return fumo_priors.precompute(sources, store, **{"model": model, "size": 96, "scheduler": scheduler} | options)

    return run


@pytest.fixture(scope="session")
def tiny_qwen(tmp_path_factory):
    from random_qwen import save_random_qwen

    folder = tmp_path_factory.mktemp("models") / "tiny-qwen"
    save_random_qwen(folder)
    return folder


@pytest.fixture
def server(tiny_qwen):
    fake = FakeServer(tiny_qwen)
    yield fake
    fake.stop()


@pytest.fixture
def served(precompute, server):
    """`precompute` through the fake server, with quick retries."""

    def run(sources, store, config=None, **options):
        config = dict(config or {})
        config["server"] = {"concurrency": 4, "attempts": 3, "backoff": 0.01} | config.get("server", {})
        return precompute(sources, store, config=config, **{"model": server.model, "server": server.url} | options)

    return run


@pytest.fixture
def store(tmp_path):
    return tmp_path / "priors.zarr"


@pytest.fixture(scope="session")
def pairs_store(precompute, tmp_path_factory):
    """Eight pairs at short side 48, every second one with a reflection layer."""
    folder = tmp_path_factory.mktemp("training")
    write_pairs(folder / "pairs", 8)
    for seed in range(0, 8, 2):
        save(folder / f"pairs/reflection_layer/{seed}.png", with_glare(0 * photo(seed), seed))
    return precompute(folder / "pairs", folder / "pairs.zarr", size=48).store


@pytest.fixture(scope="session")
def train_tiny(pairs_store):
    """`train` on that store with the smallest models. `config` adds to their settings."""

    def run(kind, output, config=None, priors=None, **options):
        tables = tiny_settings(kind, config, has_base=options.get("preset") == "paper")
        defaults = {"preset": "small", "allow_overlap": True}
        return fumo_train.train(kind, priors or pairs_store, output, config=tables, **defaults | options)

    return run


@pytest.fixture(scope="session")
def runs(train_tiny, pairs_store, tmp_path_factory):
    """A short run of each removal model."""
    folder = tmp_path_factory.mktemp("runs")
    for kind in ("coarse", "refine", "ragnet"):
        train_tiny(kind, folder / kind, validate=pairs_store, coarse=folder / "coarse" if kind == "refine" else None)
    return folder
