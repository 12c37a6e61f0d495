import shutil
import socket
import threading
from contextlib import ExitStack, contextmanager

import httpx
import pytest
import uvicorn
from helpers import fit, picture
from playwright.sync_api import expect, sync_playwright
from service_helpers import animation, bearer, noised, png, scan

from meetsafe.models import assets
from meetsafe.service.app import create_app
from meetsafe.service.limits import Limits

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on the PATH")
expect.set_options(timeout=30_000)

HOSTILE = "<img src=x onerror=console.log(1)>&amp;.png"
WIDTH = 390


@contextmanager
def running(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def open_page(browser):
    """Opens a guard's page. It must stay in its width, within its policy and on its own server."""
    page, faults = browser.new_page(viewport={"width": WIDTH, "height": 700}), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda note: "Content Security" in note.text and faults.append(note.text))

    def opened(guard, **options):
        url = servers.enter_context(running(create_app(guard, **options)))
        page.on("request", lambda sent: url in sent.url or faults.append(sent.url))
        page.goto(url)
        return page

    with ExitStack() as servers:
        yield opened
        width = page.evaluate("document.documentElement.scrollWidth")
        page.close()
    assert (faults, width) == ([], WIDTH)


@pytest.fixture(scope="module")
def passing(guard, correct):
    return correct[0][~guard(correct[0]).flagged]


def choose(page, files):
    chosen = [{"name": n, "mimeType": "image/png", "buffer": b} for n, b in files.items()]
    page.set_input_files("#files", chosen)


def enter_token(page, token):
    page.fill("#token", token)
    page.keyboard.press("Enter")


def test_a_batch_puts_failures_and_flags_first_and_is_not_traffic(open_page, guard, passing):
    page, attacked = open_page(guard, scores=True, limits=Limits(body=9000)), noised(passing[:1])
    expect(page.locator("#drift-state")).to_have_text("No traffic yet")
    files = {HOSTILE: png(passing[0]), "b.png": png(attacked[0]), "c": b"x", "d": bytes(9001)}
    choose(page, files)
    expect(page.locator("#summary")).to_have_text("4 files: 2 not checked, 1 flagged, 1 passed.")
    assert page.locator(".name").all_inner_texts() == ["c", "d", "b.png", HOSTILE]
    expect(page.locator(".error li").last).to_contain_text("limit of 9,000 bytes")
    expect(page.locator(".flagged li")).to_contain_text(f"Signal: {guard(attacked).fired[0]}")
    expect(page.locator("#total-trials")).to_have_text("21 flagged")
    expect(page.locator("#total-images b")).to_have_text("0")
    page.click("#clear")
    expect(page.locator("#results li")).to_have_count(0)


def test_a_verdict_says_why_and_the_rate_is_among_harmless_labels(open_page, model, clean, fresh):
    names = [f"<i>{letter}" for letter in "abcdefghij"]
    guard = fit(model, clean[:600], sentinel=assets.SENTINEL, class_names=names, harmless=[0, 2, 6])
    page, verdict = open_page(guard, scores=True), guard(images := fresh[:64])
    covered = [label in (0, 2, 6) for label in verdict.label.tolist()]
    doubted = int((verdict.flagged & (verdict.label != verdict.sentinel_label)).nonzero()[0])
    with httpx.Client(base_url=page.url) as client:
        scan(client, *map(png, images))
    choose(page, {"a": png(images[doubted]), "b": png(images[covered.index(False)])})
    said, seen = names[verdict.label[doubted]], names[verdict.sentinel_label[doubted]]
    expect(page.locator(".flagged .why")).to_contain_text(
        f"The model sees “{said}”, but the sentinel sees “{seen}”. It was flagged because"
    )
    expect(page.locator(".passed .why")).to_contain_text("Only images with a harmless label")
    expect(page.locator("#total-flagged")).to_contain_text(
        f"{verdict.flagged.sum()} of {sum(covered)} images with a harmless label"
    )
    expect(page.locator("#classes")).to_contain_text(said)
    page.click("#clear")
    choose(page, {"a": png(picture(images[0]).resize((280, 28))), "b": animation(images[:3])})
    expect(page.locator("#results")).to_contain_text("Only 10% of this picture was seen")
    expect(page.locator("#results")).to_contain_text("All 3 frames were checked.")


def test_the_token_comes_first_and_drift_shows_with_no_upload(open_page, guard, passing):
    page = open_page(guard, token="sécret", operator_token="boss")
    with httpx.Client(base_url=page.url, headers=bearer("boss")) as client:
        scan(client, *map(png, noised(passing[:12])))
    expect(page.locator("#drift-state")).to_have_text("Traffic and drift are withheld")
    enter_token(page, "guess")
    expect(page.locator("#token-state")).to_have_text("The token is wrong.")
    choose(page, {"a.png": png(passing[0])})
    expect(page.locator(".error .why")).to_have_text("The token is wrong.")
    enter_token(page, "sécret")
    expect(page.locator(".passed li")).to_have_count(1)
    expect(page.locator("#drift")).to_contain_text("12 of the last 12 images")
    expect(page.locator("#withheld")).to_be_visible()
    enter_token(page, "boss")
    expect(page.locator("#signals")).to_contain_text(guard(noised(passing[:12])).fired[0])
    page.route("**/v1/traffic*", lambda route: route.fulfill(status=502, body="Bad Gateway"))
    page.select_option("#period", "day")
    expect(page.locator("#drift-state")).to_have_text("Drift is unknown")


def test_each_failure_has_its_own_reason_and_can_be_retried(open_page, guard, passing):
    page, replies = open_page(guard), []
    page.route("**/v1/try", lambda route: replies.pop()(route) if replies else route.continue_())
    replies.append(lambda route: route.abort())
    choose(page, {"a.png": png(passing[0])})
    expect(page.locator(".why")).to_have_text("The service could not be reached.")
    for status, reason in [(413, "too large"), (502, "A proxy could not"), (200, "did not come")]:
        replies.append(lambda route, status=status: route.fulfill(status=status, body="<html>"))
        page.get_by_role("button", name="Retry a.png").press("Enter")
        expect(page.locator(".error .why")).to_contain_text(reason)
    replies.append(lambda route: route.fulfill(status=503, headers={"Retry-After": "0.1"}))
    page.click("#retry")
    expect(page.locator(".passed li")).to_have_count(1)
    expect(page.locator("#summary")).to_be_focused()


def test_a_dropped_folder_past_the_trials_can_go_on_as_traffic(open_page, guard, passing, tmp_path):
    page = open_page(guard, limits=Limits(trials=2))
    (inner := tmp_path / "photos" / "inner").mkdir(parents=True)
    for name in [".DS_Store", ".hidden.png", *(f"{n}.png" for n in range(7))]:
        (inner / name).write_bytes(png(passing[0]))
    data = {"items": [], "files": [str(inner.parent)], "dragOperationsMask": 1}
    devtools = page.context.new_cdp_session(page)
    for kind in ("dragEnter", "dragOver", "drop"):
        devtools.send("Input.dispatchDragEvent", {"type": kind, "x": 50, "y": 50, "data": data})
    expect(page.locator("#summary")).to_have_text("8 files: 6 not checked, 0 flagged, 2 passed.")
    expect(page.locator("#choice-note")).to_have_text("Left out 1 system file.")
    expect(page.locator(".error .why").last).to_contain_text("limit of 2 trial images an hour")
    page.check("#as-traffic")
    page.click("#retry")
    expect(page.locator("#total-images b")).to_have_text("6")
    expect(page.locator(".passed .name").last).to_have_text("photos/inner/6.png")
