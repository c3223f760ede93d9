"""The review page in a real browser."""

import contextlib
import json
import re
import shutil
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from urllib.parse import urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from robostage.core import open_dataset
from robostage.core.files import tree_stamp
from robostage.core.pairs import SavedPairs
from robostage.core.recorded_policy import RecordedPolicy
from robostage.core.review.server import ReviewServer
from robostage.core.review.session import Session
from robostage.core.review.settings import ReviewSettings
from robostage.core.video import write_video
from robostage.core.writers import write_dataset
from tests.review.support import BLACK, FAULTY, IDLE, labels_file, record_trials, robostage, saved_marks, write_labels
from tests.train.synthetic import BLUE_PER_STEP, libero_episodes
from tests.train.training.support import run, small_config

expect.set_options(timeout=60_000)
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    if not (program := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_QUIET)


@pytest.fixture
def tab(browser):
    """Opens an address. No tab may raise an error, or ask any other server for anything."""
    context, errors, hosts = browser.new_context(viewport={"width": 1300, "height": 900}), [], set()
    context.on("weberror", lambda error: errors.append(error.error))
    context.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))

    def open_tab(url):
        page = context.new_page()
        page.goto(url)
        expect(page.locator("#checks")).to_contain_text("Checks done")
        return page

    yield open_tab
    context.close()
    assert not errors and hosts <= {"127.0.0.1"}


def serving(*datasets, **settings):
    return ReviewServer(Session(datasets, ReviewSettings(**settings)), port=0)


def names(page):
    return page.locator("#list strong").all_inner_texts()


def choose(page, name):
    page.locator("#list strong").get_by_text(str(name), exact=True).click()
    expect(page.locator("#cameras")).to_have_attribute("data-frame", re.compile(r"\d+"))


def go_to(page, frame):
    for key in ("Home", *["Shift+ArrowRight"] * (frame // 20), *["ArrowRight"] * (frame % 20)):
        page.keyboard.press(key)
    expect(page.locator("#cameras")).to_have_attribute("data-frame", str(frame))


def press(page, key, marks):
    page.keyboard.press(key)
    expect(page.locator("#marks .tag")).to_have_text(marks)


def test_find_watch_label_reload_and_train(tab, faulty, tmp_path):
    before = tree_stamp([faulty])
    with serving(faulty) as server:
        page = tab(server.url)
        assert set(map(int, names(page)[:3])) == FAULTY
        page.select_option("#filter", "faults")
        assert set(map(int, names(page))) == FAULTY
        page.select_option("#filter", "all")
        page.select_option("#sort", "longest")
        assert names(page)[0] == str(max(open_dataset(faulty), key=lambda episode: episode.length).index)
        page.fill("#search", "idle")
        assert names(page) == [str(IDLE)]
        page.fill("#search", "")

        choose(page, IDLE)
        expect(page.locator("#flags")).to_contain_text("stands still for the first")
        expect(page.locator("#plots figcaption").first).to_contain_text("progress")
        expect(page.locator("#cameras")).to_have_attribute("data-frame", re.compile(r"^([3-9]\d|\d{3})$"))
        go_to(page, 70)
        press(page, "i", [re.compile("trimmed to 70")])
        choose(page, 0)
        press(page, "d", ["drop"])
        choose(page, 1)
        press(page, "f", ["failure"])
        choose(page, BLACK)
        press(page, "k", ["keep"])
        choose(page, 2)
        press(page, "r", ["reference"])
        go_to(page, 30)
        page.keyboard.press("p")
        go_to(page, 44)
        press(page, "p", ["reference", "precise 30\N{EN DASH}44"])
        press(page, "d", ["drop", "reference", re.compile("precise")])

        page.reload()
        expect(page.locator("#name")).to_have_text("Episode 2")
        expect(page.locator("#count")).to_contain_text("5 marked")
        press(page, "u", ["reference", re.compile("precise")])

    idle_length = open_dataset(faulty)[IDLE].length
    assert saved_marks(faulty) == {
        0: {"keep": False},
        1: {"success": False},
        2: {"reference": True, "precise": [[30, 45]]},
        BLACK: {"keep": True},
        IDLE: {"trim": [70, idle_length]},
    }
    assert tree_stamp([faulty]) == before
    checkpoint = run(small_config(faulty, num_train_steps=2), tmp_path).checkpoint
    trained = set(map(int, json.loads((checkpoint.path / "episodes.json").read_text())["checksums"]))
    assert set(range(24)) - trained == {0, 1} | FAULTY - {BLACK}
    assert checkpoint.config.data.selection.trims == ((IDLE, 70, idle_length),)


@pytest.mark.parametrize("kind", ["lerobot", "hdf5", "rlds", "videos"])
def test_every_camera_shows_the_frame_of_the_step_in_any_format(tab, tmp_path, kind):
    episodes = libero_episodes(2, length=60)
    if kind == "videos":
        write_video((dataset := tmp_path / "clips") / "one.mp4", next(iter(episodes[0].frames.values())), 20, crf=0)
    else:
        write_dataset(dataset := tmp_path / "data", episodes, kind, fps=20)
    with serving(dataset) as server:
        page = tab(server.url)
        choose(page, names(page)[0])
        for frame in (0, 23, 24, 51):
            go_to(page, frame)
            blues = page.locator("#cameras canvas").evaluate_all(
                "all => all.map(canvas => canvas.getContext('2d').getImageData(16, 16, 1, 1).data[2])"
            )
            assert len(blues) == (1 if kind == "videos" else 2)
            np.testing.assert_allclose(blues, frame * BLUE_PER_STEP, atol=4)


def test_a_kill_loses_no_mark(tab, demos):
    command = [sys.executable, "-m", "robostage.core", "review", demos, "--port=0"]
    for key, marks in (("d", ["drop"]), ("s", ["drop", "success"])):
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                page = tab(server.stdout.readline().split()[1])
                choose(page, 5)
                press(page, key, marks)
            finally:
                server.send_signal(signal.SIGKILL)
    assert saved_marks(demos) == {5: {"keep": False, "success": True}}
    page.keyboard.press("r")
    expect(page.locator("#message")).to_contain_text("The server has stopped")
    expect(page.locator("#marks .tag")).to_have_text(marks)


def test_two_tabs_and_an_editor_do_not_undo_each_other(tab, demos):
    with serving(demos) as server:
        first, second = tab(server.url), tab(server.url)
        for page in (first, second):
            choose(page, 4)
        second.route("**/state?*", lambda route: route.fulfill(json={}))  # so that it does not hear of the first's
        press(first, "d", ["drop"])
        second.keyboard.press("k")
        expect(second.locator("#message")).to_contain_text("changed in another tab")
        press(second, "s", ["drop", "success"])
        press(second, "k", ["keep", "success"])
        first.keyboard.press("u")
        expect(first.locator("#message")).to_contain_text("changed in another tab")

        edited = json.loads(labels_file(demos).read_text())
        write_labels(demos, *edited["episodes"], {"episode": 7, "note": "wet table"})
        expect(first.locator("#list")).to_contain_text("wet table")
        press(first, "r", ["keep", "success", "reference"])
    assert saved_marks(demos) == {4: {"keep": True, "success": True, "reference": True}, 7: {"note": "wet table"}}


def test_a_file_that_is_being_edited_is_never_written_over(tab, demos):
    with serving(demos) as server:
        page = tab(server.url)
        labels_file(demos).write_text('{"version": 1, "episodes": [')
        page.keyboard.press("d")
        expect(page.locator("#message")).to_contain_text("not valid JSON")
    assert labels_file(demos).read_text().endswith("[")


def test_stale_labels_are_shown_and_can_be_discarded(tab, demos):
    write_labels(demos, {"episode": 1, "keep": False, "digest": "of other data"}, {"episode": 2, "keep": False})
    with serving(demos) as server:
        page = tab(server.url)
        page.get_by_text("Discard them").click()
        expect(page.locator("#notices")).to_be_empty()
    assert saved_marks(demos) == {2: {"keep": False}}


def test_task_text_stays_text(tab, tmp_path):
    task = "<img src=x onerror=\"document.title='ran'\"> & {{7*7}} 拿起"
    episode = libero_episodes(1)[0]
    write_dataset(
        dataset := tmp_path / "<b>odd", [type(episode)(task, episode.columns, episode.frames)], "lerobot", fps=20
    )
    with serving(dataset) as server:
        page = tab(server.url)
        expect(page.locator("#task")).to_have_text(task)
        expect(page.locator("#list")).to_contain_text(task)
        assert page.title().startswith("<b>odd") and not page.locator("img, b").count()


def test_the_least_sure_pair_comes_first_and_the_answer_reaches_pbrl(tab, demos, tmp_path):
    build = ("pbrl", "build", "--dataset-1", demos, "--output-dir=pairs", "--num-queries=40", "--reward-target=gain")
    robostage(*build)
    queries = SavedPairs.open(tmp_path / "pairs").arrays("queries.npz")
    with serving(demos, pairs=tmp_path / "pairs") as server:
        page = tab(server.url)
        page.keyboard.press("c")
        expect(sides := page.locator("#sides")).to_have_attribute("data-pair", re.compile("."))
        first = sides.get_attribute("data-pair")
        page.keyboard.press("1")
        expect(sides).to_have_attribute("data-pair", re.compile(f"^(?!{first}$)."))
        page.keyboard.press("u")
        expect(sides).to_have_attribute("data-pair", first)
        page.keyboard.press("2")
        expect(sides).to_have_attribute("data-pair", re.compile(f"^(?!{first}$)."))
    (pair,) = json.loads(labels_file(demos).read_text())["pairs"]
    row = [pair[side][key] for side in ("worse", "better") for key in ("episode", "start")]
    gaps = np.ptp(queries["scores"], axis=1)
    assert gaps[queries["indices"].tolist().index(row)] <= gaps.min() + 0.01
    robostage(*build)
    kept = SavedPairs.open(tmp_path / "pairs").arrays("pairs.npz")
    assert kept["label"][kept["indices"].tolist().index(row)] == 1


def test_pairs_are_offered_without_pbrl_too(tab, demos):
    with serving(demos) as server:
        page = tab(server.url)
        page.keyboard.press("c")
        expect(page.locator("#sides canvas")).to_have_count(4)
        page.keyboard.press("1")
        expect(page.locator("#message")).to_have_text("Saved.")
    (pair,) = json.loads(labels_file(demos).read_text())["pairs"]
    assert pair["better"]["end"] - pair["better"]["start"] == 32


def test_trials_are_marked_blind_and_then_compared(tab, tmp_path):
    policies = [RecordedPolicy(name, name, 100) for name in ("ours", "theirs")]
    datasets = [record_trials(tmp_path / one.run, [(one, 1.5)] * 3, seed=seed) for seed, one in enumerate(policies)]
    with serving(*datasets) as server:
        page = tab(server.url)
        for name in names(page):
            page.click("#show-results")
            expect(page.locator("#results")).to_contain_text("stay hidden")
            choose(page, name)
            assert not re.search(
                r"ours|theirs|1\.5x", page.inner_text("body") + page.title() + page.url.partition("#")[2]
            )
            go_to(page, 10)
            press(page, "t", ["success", "done at 10"])
        page.click("#show-results")
        expect(page.locator("#results")).to_contain_text("is not shown to differ")
        assert page.locator("#results tr").nth(1).inner_text().split("\t")[1:4] == [
            "ours, step 100",
            "1.5x",
            "3/3 (100%)",
        ]


def test_only_the_page_itself_can_read_or_mark(demos):
    def status(url, headers, change=None):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with contextlib.suppress(urllib.error.HTTPError):
            return opener.open(urllib.request.Request(url, change and json.dumps(change).encode(), headers)).status
        return "refused"

    session = Session([demos], ReviewSettings())
    with ReviewServer(session, port=0) as server:
        marks, as_json = (
            f"{server.url}episodes/{session.datasets[0].ids[0]}/marks",
            {"Content-Type": "application/json"},
        )
        change, root = {"now": {"keep": False}, "before": {"keep": None}}, server.url.rsplit("/", 2)[0]
        assert urlsplit(server.url).hostname == "127.0.0.1"
        assert status(marks, as_json | {"Origin": "http://127.0.0.1:1"}, change) == "refused"
        assert status(marks, {"Content-Type": "text/plain"}, change) == "refused"
        assert status(f"{server.url}episodes", {"Host": "other.example"}) == "refused"
        assert status(f"{root}/episodes", {}) == "refused" and not labels_file(demos).exists()
        assert status(marks, as_json | {"Origin": root}, change) == 200
