"""The report in a real browser, opened from disk."""

import shutil

import pytest
from helpers import photo, save, write_pairs
from playwright.sync_api import expect, sync_playwright

from fumo_priors import inspect_store, open_store
from fumo_priors.report import page as page_module

HOSTILE_NAME = "<img src=x onerror=\"document.title='hacked'\">&amp;.png"
HOSTILE_REPLY = "</script><script>document.title='hacked'</script><!-- [[20, 20, 120, 90]]"


@pytest.fixture
def open_report(tmp_path, store):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    problems = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        page = browser.new_context(offline=True).new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))

        def open_page():
            inspect_store(store, html=tmp_path / "report.html")
            page.goto((tmp_path / "report.html").as_uri())
            return page

        yield open_page
        assert not problems and "hacked" not in page.title()
        browser.close()


@pytest.fixture
def filled(tmp_path, store, served, server):
    pairs = write_pairs(tmp_path / "d", 5)
    served(pairs, store)
    server.reply = HOSTILE_REPLY
    for dimming, name in enumerate((HOSTILE_NAME, "copy.png"), 2):
        save(pairs / "blended" / name, photo(20))
        save(pairs / "transmission_layer" / name, photo(20) // dimming)
    (pairs / "blended" / "<b>broken.png").touch()
    served(pairs, store)
    return open_store(store)


def names(page):
    return page.locator(".card b").all_text_contents()


def test_the_gallery_sorts_filters_and_searches(filled, store, open_report):
    page = open_report()
    expect(page.locator(".histogram")).to_have_count(3)
    details = {one["id"]: one for one in inspect_store(store, filled.ids)["details"]}
    assert names(page) == sorted(filled.ids, key=lambda name: -details[name]["intensity"])
    page.select_option("#sort", "disagreeing")
    assert names(page) == sorted(filled.ids, key=lambda name: details[name]["agreement"])
    page.select_option("#filter", "flagged")
    assert set(names(page)) == {f"blended/{HOSTILE_NAME}", "blended/copy.png"}
    page.select_option("#filter", "boxless")
    assert len(names(page)) == 5
    page.fill("#search", "3.PNG")
    assert names(page) == ["blended/3.png"]
    assert "<b>broken.png: no target" in page.locator(".finding", has_text="failed sample").text_content()
    assert page.evaluate("[...document.querySelectorAll('.card img')].every((image) => image.naturalWidth > 0)")


def test_one_sample_shows_its_evidence_as_text(filled, open_report):
    page = open_report()
    page.locator(".card", has_text="onerror").first.click()
    sample = filled[page.text_content("#title")]
    assert sample.id == f"blended/{HOSTILE_NAME}" and page.text_content("#reply") == HOSTILE_REPLY
    expect(page.locator("#marks .box")).to_have_count(1)

    stage = page.locator("#stage").bounding_box()
    page.mouse.move(stage["x"] + 0.7 * stage["width"], stage["y"] + 0.9 * stage["height"])
    expect(page.locator("#patch-title")).to_contain_text("row 1, column 1")
    shown = [float(text[:-1]) / 100 for text in page.locator("#probabilities b").all_text_contents()]
    assert shown == pytest.approx(sample.probabilities[1, 1], abs=1e-3)

    page.fill("#opacity", "20")
    expect(page.locator("#overlay")).to_have_css("opacity", "0.2")
    page.get_by_role("button", name="Gate").click()
    expect(page.locator("#high")).to_have_text("1.25")
    page.click("#next")
    expect(page.locator("#title")).not_to_have_text(sample.id)
    page.keyboard.press("Escape")
    expect(page.locator("#viewer")).to_be_hidden()


def test_a_large_store_states_its_selection(filled, open_report, monkeypatch):
    monkeypatch.setattr(page_module, "MOST_PICTURED", 3)
    page = open_report()
    expect(page.locator("main > .note")).to_contain_text("all 7 samples. Pictures are included for 3")
    assert len(names(page)) == 3
    page.uncheck("#pictured")
    assert len(names(page)) == 7
