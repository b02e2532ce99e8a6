"""The report in a real browser, opened from disk."""

import csv
import shlex
import shutil

import numpy as np
import pytest
from helpers import fumo, photo, save, with_glare, write_lines, write_pairs, write_photos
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
        page = browser.new_context(offline=True, has_touch=True).new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        page.on(
            "request",
            lambda request: request.url.startswith(("file:", "data:", "blob:")) or problems.append(request.url),
        )

        def open_page(*ids, of=store):
            inspect_store(of, ids, html=tmp_path / "report.html")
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
    return page.locator(".card").evaluate_all("(cards) => cards.map((card) => card.title)")


def shown(page):
    return page.text_content("#title"), page.text_content("#patch-title").partition(":")[0]


def test_the_gallery_sorts_filters_and_searches(filled, store, open_report):
    page = open_report()
    expect(page.locator(".histogram")).to_have_count(3)
    details = {one["id"]: one for one in inspect_store(store, filled.ids)["details"]}
    assert names(page)[:-1] == sorted(filled.ids, key=lambda name: -details[name]["intensity"])
    page.select_option("#sort", "disagreeing")
    assert names(page)[:-1] == sorted(filled.ids, key=lambda name: details[name]["agreement"])
    page.select_option("#filter", "flagged")
    assert names(page) in (["blended/copy.png"], [f"blended/{HOSTILE_NAME}"])
    page.select_option("#filter", "boxless")
    assert len(names(page)) == 5
    page.fill("#search", "3.PNG")
    assert names(page) == ["blended/3.png"]
    assert page.evaluate("[...document.querySelectorAll('.card img')].every((image) => image.naturalWidth > 0)")


def test_one_sample_shows_its_evidence_as_text(filled, open_report):
    page = open_report()
    page.locator(".card", has_text="onerror").first.click()
    sample = filled[page.text_content("#title")]
    assert sample.id == f"blended/{HOSTILE_NAME}" and page.text_content("#reply") == HOSTILE_REPLY
    expect(page.locator("#marks .box")).to_have_count(1)

    stage = page.locator("#stage").bounding_box()
    page.mouse.click(stage["x"] + 0.7 * stage["width"], stage["y"] + 0.9 * stage["height"])
    expect(page.locator("#patch-title")).to_contain_text("row 1, column 1")
    shares = [float(text[:-1]) / 100 for text in page.locator("#probabilities b").all_text_contents()]
    assert shares == pytest.approx(sample.probabilities[1, 1], abs=1e-3)

    page.fill("#opacity", "20")
    expect(page.locator("#overlay")).to_have_css("opacity", "0.2")
    page.get_by_role("button", name="Gate").click()
    expect(page.locator("#legend span").last).to_have_text("1.25")
    page.click("#next")
    expect(page.locator("#title")).not_to_have_text(sample.id)
    page.keyboard.press("Escape")
    expect(page.locator("#viewer")).to_be_hidden()


def test_it_opens_with_a_verdict_the_scorer_and_what_the_figures_mean(tmp_path, filled, open_report, precompute):
    page = open_report()
    expect(page.locator("#scorer")).to_contain_text("tiny-qwen")
    expect(page.locator(".figures")).to_contain_text("1 is perfect and 0 is chance. Plain brightness gets")
    rows = []
    for seed in range(12):
        mixed, target = with_glare(photo(seed), seed), photo(seed)
        rows.append(
            {
                name: str(save(tmp_path / f"{name}{seed}.png", one))
                for name, one in (("mixed", mixed), ("target", target))
            }
        )
        np.save(tmp_path / f"good{seed}.npy", truth := (mixed - target).mean(2) / 255)
        np.save(tmp_path / f"bad{seed}.npy", 1 - truth)
    for level in ("good", "bad"):
        lines = [row | {"prior": f"{level}{seed}.npy"} for seed, row in enumerate(rows)]
        made = precompute(write_lines(tmp_path / "m.jsonl", lines), tmp_path / level, import_priors=True)
        expect(open_report(of=made.store).locator("#verdict")).to_have_class(level)
    unpaired = precompute(write_photos(tmp_path / "photos", 3), tmp_path / "unpaired").store
    expect(open_report(of=unpaired).locator("#verdict")).to_contain_text("have no targets")


def test_a_pair_with_no_reflection_is_not_the_least_agreeing(tmp_path, store, precompute, open_report):
    pairs = write_pairs(tmp_path / "d", 3)
    save(pairs / "blended/1.png", photo(1) | np.random.default_rng(0).integers(0, 8, (120, 170, 3), np.uint8))
    save(pairs / "reflection_layer/1.png", 0 * photo(1))
    precompute(pairs, store)
    (page := open_report()).select_option("#sort", "disagreeing")
    assert names(page)[-1] == "blended/1.png"
    expect(page.locator(".card").last).to_contain_text("no reflection")


def test_the_prior_the_truth_and_their_difference_are_seen_together(filled, open_report):
    (page := open_report()).locator(".card").first.click()
    expect(page.locator("#beside figcaption")).to_have_text(
        ["Intensity01", "True reflection01", "Intensity − truth-11"]
    )
    for image in page.locator("#beside img").all():
        expect(image).to_be_in_viewport(ratio=1)


def test_the_address_keeps_the_view_and_back_closes_the_viewer(filled, open_report):
    page = open_report()
    page.select_option("#filter", "boxless")
    page.locator(".card").nth(1).click()
    page.get_by_role("button", name="Gate").click()
    page.keyboard.press("ArrowRight")
    page.keyboard.press("Shift+ArrowDown")
    address, before = page.url, shown(page)
    page.reload()
    assert shown(page) == before and page.get_attribute("#views :text('Gate')", "aria-pressed") == "true"
    page.go_back()
    expect(page.locator("#viewer")).to_be_hidden()
    page.goto("about:blank")
    page.go_back()
    assert page.input_value("#filter") == "boxless" and len(names(page)) == 5

    (other := page.context.new_page()).goto(address)
    assert shown(other) == before
    other.keyboard.press("Escape")
    other.wait_for_url(lambda url: "sample=" not in url and "boxless" in url)
    other.goto(address.partition("#")[0] + "#sort=__proto__&filter=x&sample=nothing&patch=9")
    assert len(names(other)) == 8


def test_flags_come_whole_as_links_with_advice_a_download_and_the_command(
    tmp_path, store, precompute, open_report, monkeypatch
):
    rows = [{"id": f"=copy {number}", "mixed": str(save(tmp_path / "a.png", photo(0)))} for number in range(210)]
    precompute(write_lines(tmp_path / "m.jsonl", rows), store, size=32)
    monkeypatch.setattr(page_module, "MOST_PICTURED", 2)
    monkeypatch.chdir(tmp_path)
    (page := open_report()).click(".finding summary")
    expect(page.locator(".finding li a")).to_have_count(209)
    expect(page.locator(".finding p")).to_contain_text("One of each set")
    with page.expect_download() as download:
        page.click("#download")
    lines = list(csv.reader(download.value.path().read_text("utf-8-sig").splitlines()))
    assert len(lines) == 210 and lines[-1] == ["'=copy 209", "duplicate", "duplicate of =copy 0"]
    assert "1 sample kept" in fumo(*shlex.split(page.text_content("#curate code"))[1:]).stdout
    page.select_option("#filter", "flagged")
    expect(page.locator("#count")).to_have_text("209 of 210")
    page.locator(".finding li a").last.click()
    expect(page.locator("#title")).to_have_text("=copy 209")


def test_the_arrows_step_after_a_search_and_after_the_slider(filled, open_report):
    page = open_report()
    page.fill("#search", "3.png")
    page.locator(".card").focus()
    page.keyboard.press("Enter")
    expect(page.locator("#position")).to_have_text("1 of 1")
    page.keyboard.press("Escape")
    expect(page.locator(".card")).to_be_focused()
    page.fill("#search", "")
    page.locator(".card").first.click()
    page.click("#opacity")
    expect(page.locator("#title")).to_be_focused()
    page.keyboard.press("ArrowRight")
    expect(page.locator("#position")).to_have_text("2 of 8")


def test_the_viewer_closes_once_and_stays_closed_when_the_browser_is_slow_to_go_back(filled, open_report):
    page = open_report()
    page.evaluate("() => { window.backs = []; history.back = () => backs.push(History.prototype.back); }")
    page.locator(".card").first.click()
    for key in ("Escape", "Escape", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator("#position")).to_have_text("1 of 8")
    expect(page.locator("#viewer")).to_be_visible()  # Or what is typed now would be lost by going back.
    assert page.evaluate("backs.map((back) => back.call(history)).length") == 1
    expect(page.locator(".card").first).to_be_focused()
    page.fill("#search", "3.png")
    assert names(page) == ["blended/3.png"] and page.is_hidden("#viewer")


def test_a_patch_stays_chosen_by_tap_or_keyboard(filled, open_report):
    (page := open_report()).locator(".card").first.tap()
    page.tap("#stage", position={"x": 5, "y": 5})
    page.hover("#stage")
    page.hover("#facts")
    expect(page.locator("#title")).to_be_focused()
    assert shown(page)[1] == "Patch at row 0, column 0"
    page.focus("#stage")
    for key in ("ArrowRight", "ArrowDown", "ArrowDown"):
        page.keyboard.press(key)
    assert shown(page)[1] == "Patch at row 1, column 1"


def test_a_failed_sample_is_found_with_its_cause(filled, open_report):
    (page := open_report()).fill("#search", "broken")
    expect(page.locator(".card")).to_contain_text(["<b>broken.png"])
    page.click(".card")
    expect(page.locator("#facts")).to_contain_text("failed: no target")


def test_a_sample_without_pictures_has_figures_and_a_command_that_draws_it(
    tmp_path, filled, open_report, monkeypatch, caplog
):
    monkeypatch.chdir(tmp_path)
    caplog.set_level("WARNING", "fumo")
    monkeypatch.setattr(page_module, "_PICTURE_BYTES", 60_000)
    page = open_report(*(name for name in filled.ids if "onerror" not in name))
    expect(page.locator("#selection")).to_contain_text("of the 6 that were named")
    assert "got no pictures" in caplog.text
    page.fill("#search", "onerror")
    page.click(".card")
    expect(page.locator("#facts")).to_contain_text("Mean intensity")
    fumo(*shlex.split(page.text_content("#command"))[1:])
    page.goto((tmp_path / "sample.html").as_uri())
    expect(page.locator(".card:has(img) b")).to_have_text([HOSTILE_NAME])


def test_a_card_shows_the_files_name_and_its_source(tmp_path, store, precompute, open_report):
    save(tmp_path / "rrw/RRW_dataset_2023/training_set/indoor/camera_a/frame_0017.png", photo(0))
    precompute(tmp_path / "rrw", store)
    expect(open_report().locator(".card > :not(div)")).to_contain_text(["frame_0017.png", "rrw › …/indoor/camera_a"])


def test_the_text_fits_stores_without_maps_boxes_or_evidence(tmp_path, store, precompute, open_report):
    precompute(photos := write_photos(tmp_path / "photos", 2), store, only="scores")
    expect((page := open_report()).locator("#selection")).to_contain_text("no pictures")
    expect(page.locator(".card").first).to_contain_text("pending")
    np.save(tmp_path / "p.npy", np.zeros((120, 170)))
    manifest = write_lines(tmp_path / "m.jsonl", [{"mixed": str(photos / "0.png"), "prior": "p.npy"}])
    open_report(of=precompute(manifest, tmp_path / "imported", import_priors=True).store).click(".card")
    expect(page.locator("#patch")).to_contain_text("The prior was imported")
    assert "box" not in (page.inner_text("main") + page.inner_text("aside") + page.text_content("#filter")).lower()


def test_a_click_beside_the_viewer_closes_it_and_the_page_stays_put(filled, open_report):
    (page := open_report()).locator(".card").first.click()
    top = page.evaluate("scrollY")
    page.mouse.move(3, 3)
    page.mouse.wheel(0, -500 if top else 500)
    page.wait_for_timeout(200)
    assert page.evaluate("scrollY") == top
    page.click("#facts")
    expect(page.locator("#viewer")).to_be_visible()
    page.mouse.click(3, 3)
    expect(page.locator("#viewer")).to_be_hidden()
