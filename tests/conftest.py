import pytest
from distributed import LocalCluster
from fake_server import FakeServer

import fumo_priors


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
