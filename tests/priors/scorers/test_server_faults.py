import base64
import itertools
import json
import math

import numpy as np
import pytest
from fake_server import FIRST_LABEL_ID, FakeServer
from helpers import assert_same_store, fumo, photo, save, snapshot, write_photos
from vllm_on_cpu import free_port

from fumo_priors import FumoError, inspect_store, open_store
from fumo_priors.store.contents import Contents


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path / "photos", 3)


def is_box_query(body):
    return not body.get("logprobs")


def test_boxes_come_back_in_source_pixels(tmp_path, store, served, server):
    save(tmp_path / "large.jpg", photo(0, 1800, 2700))
    server.reply = "[[0, 280, 854, 1148]]"
    served(tmp_path / "large.jpg", store)
    assert server.boxes[0].shape == (1148, 1708, 3)
    assert {patch.shape for patch in server.patches} == {(196, 196, 3)}
    sample = open_store(store)["large.jpg"]
    np.testing.assert_allclose(sample.boxes, [[0, 280 / 1148 * 1800, 1350, 1800]], rtol=1e-6)
    assert sample.scores.shape == (9, 14) and sample.evidence.box_query.seen == (1148, 1708)


@pytest.mark.parametrize(
    ("value", "cause"),
    [(None, "no logit for Mid"), (math.nan, "not finite"), (-math.inf, "not finite"), (-9999.0, "not finite")],
)
def test_a_missing_or_non_finite_logit_is_an_error(photos, store, served, server, value, cause):
    def edit(logprobs):
        del logprobs[FIRST_LABEL_ID + 2]
        return logprobs if value is None else logprobs | {FIRST_LABEL_ID + 2: value}

    server.edit_logprobs = edit
    result = served(photos, store)
    assert len(result.failures) == 3 and all(cause in why for why in result.failures.values())
    assert open_store(store).ids == []


def test_a_failed_box_query_is_not_no_boxes_and_only_it_is_repeated(photos, store, served, server):
    server.fault = lambda body: (400, "prompt too long") if is_box_query(body) else None
    result = served(photos, store)
    assert all("box query failed" in why and "prompt too long" in why for why in result.failures.values())
    assert inspect_store(store)["failed"] == 3
    assert all("prompt too long" in one.row.box_query.error for one in Contents(store).evidence.values())

    server.fault, patches = lambda body: None, len(server.patches)
    assert not served(photos, store).failures
    assert (len(server.patches), len(server.boxes)) == (patches, 3)
    assert inspect_store(store)["boxes"] == {"none": 3} and inspect_store(store)["failed"] == 0


def test_an_unreadable_reply_is_kept_and_counted_apart(photos, store, served, server):
    server.reply = "I am unable to say."
    assert not served(photos, store).failures
    sample = open_store(store)["0.png"]
    assert (sample.box_status, sample.box_reply, sample.boxes.shape) == ("unreadable", server.reply, (0, 4))


def test_passing_faults_change_nothing(photos, store, tmp_path, served, server):
    served(photos, tmp_path / "calm.zarr")
    faults = itertools.cycle([(429, "busy"), None, (500, "oops"), None, (200, "<html>"), None, (200, "{}"), None])
    server.fault = lambda body: next(faults)
    assert not served(photos, store, config={"server": {"attempts": 30, "backoff": 0.001}}).failures
    assert_same_store(store, tmp_path / "calm.zarr")


def test_requests_are_bounded_and_shared_among_servers(photos, store, served, server):
    other = FakeServer(server.model)
    server.delay = other.delay = 0.05
    served(photos, store, server=[server.url, other.url], config={"server": {"concurrency": 2}})
    other.stop()
    assert server.most_busy == other.most_busy == 2 and server.queries + other.queries == 21


def test_one_server_takes_over_from_another(photos, store, served, server):
    other = FakeServer(server.model)
    other.fault = lambda body: (503, "restarting")
    assert not served(photos, store, server=[other.url, server.url]).failures
    other.stop()
    assert server.queries == 21


def test_a_server_that_stays_away_stops_the_job_and_loses_nothing(photos, store, served, server):
    server.fault = lambda body: (503, "gone") if server.queries >= 10 else None
    with pytest.raises(FumoError, match="Run again to continue"):
        served(photos, store)
    server.fault = lambda body: None
    assert not served(photos, store).failures
    assert server.queries == 21


def test_a_slow_server_times_out(photos, store, served, server):
    server.delay = 2
    with pytest.raises(FumoError, match=r"did not answer within 0\.3 s"):
        served(photos, store, config={"server": {"timeout": 0.3, "attempts": 2}})


def test_no_server_and_the_wrong_model_are_refused(photos, store, served, server, tiny_qwen):
    with pytest.raises(FumoError, match="cannot be reached") as refusal:
        served(photos, store, server=f"http://user:password@127.0.0.1:{free_port()}")
    assert "password" not in str(refusal.value)
    server.model = f"{tiny_qwen}-AWQ"
    with pytest.raises(FumoError, match=r"serves .*-AWQ"):
        served(photos, store, model=tiny_qwen)


def test_a_key_that_the_server_echoes_is_not_repeated(photos, store, served, server, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "hunter2")
    server.fault = lambda body: (400, f"bad request with {body['authorization']}")
    assert all(why.endswith("Bearer ***") for why in served(photos, store).failures.values())
    assert "hunter2" not in str(inspect_store(store))


@pytest.mark.parametrize("answer", [(500, "oops"), (200, "<html>")])
def test_a_server_that_only_fails_stops_the_job(photos, store, served, server, answer):
    server.fault = lambda body: answer
    with pytest.raises(FumoError, match="Gave up"):
        served(photos, store)


def test_one_photo_that_the_server_chokes_on_fails_alone(photos, store, served, server):
    seen = []
    server.fault = lambda body: (
        seen.append(body["messages"]) or ((500, "oops") if body["messages"] == seen[0] else None)
    )
    assert served(photos, store).complete == 2


def test_a_password_that_the_server_echoes_is_not_repeated(photos, store, served, server):
    server.fault = lambda body: (400, f"{body['authorization']} is {base64.b64decode(body['authorization'][6:])}")
    failures = served(photos, store, server=server.url.replace("//", "//me:s3cr%40t@")).failures
    assert all(why.endswith("Basic *** is b'me:***'") for why in failures.values())
    assert not any(b"s3cr" in content for content in snapshot(store).values())


def test_a_new_store_stops_early_if_the_model_would_not_answer_with_a_label(tmp_path, store, served, server):
    photos, server.delay = write_photos(tmp_path / "photos", 40), 0.01
    server.edit_logprobs = lambda logprobs: {token: value - math.log(50) for token, value in logprobs.items()}
    with pytest.raises(FumoError, match=r"only 2\.0% of its probability"):
        served(photos, store, config={"run": {"checkpoint_seconds": 0.01}})
    assert server.queries < 140 and not Contents(store).evidence
    server.delay, another = 0, {"scorer": {"patch_prompt": "One word?"}, "run": {"least_label_share": 0}}
    assert served(photos, store, config=another).complete == 40
    assert inspect_store(store)["label_share"]["mean"] == pytest.approx(0.02, abs=1e-4)
    text = fumo("inspect", store).stdout
    assert "2.0% of the model's probability fell on the five labels" in text and "scores mean little" in text


def test_a_store_goes_on_as_it_was_scored(photos, store, tmp_path, served, server):
    asked = set()
    server.fault = lambda body: asked.add((body["messages"][0]["content"][1]["text"][:9], body["repetition_penalty"]))
    served(photos, tmp_path / "new.zarr")
    assert asked == {("This pict", 1.0), ("This phot", 1.05)}
    assert "glass" not in open_store(tmp_path / "new.zarr").scorer.patch_prompt

    earlier = {"patch_prompt": "Through glass?", "box_repetition_penalty": 1.0, "head_dtype": "model"}
    served(photos, store, config={"scorer": earlier})
    record = json.loads((store / "zarr.json").read_text())
    for name in ("box_repetition_penalty", "head_dtype"):  # The first release recorded neither.
        del record["attributes"]["fumo"]["scorer"]["settings"][name]
    (store / "zarr.json").write_text(json.dumps(record))
    asked.clear()
    assert served(write_photos(photos, 4), store).scored == 1
    assert asked == {("Through g", 1.0), ("This phot", 1.0)}
    with pytest.raises(FumoError, match="another scorer"):
        served(photos, store, config={"scorer": {"head_dtype": "float32"}})
