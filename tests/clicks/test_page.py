"""The page in a real browser: from a bare folder to a model."""

import os
import re
import shutil
import signal
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from semiseg.datasets.points import read_points
from tests import tiny

SKY = "<b>=sky</b>"
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="`make browser` installs Chromium")


@contextmanager
def labelling(root, run):
    """Yield the page's address, and then kill the command without warning."""
    options = ["--data.working_size=null", "--encoder=test_vit", "--weights=false"]
    process = tiny.start("label", "--data.root", root, "--run_dir", run, *options)
    try:
        yield next(match[0] for line in process.stdout if (match := re.search(r"http://127\S+", line)))
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        quiet = [
            "--disable-gpu",
            "--disable-quic",
            "--disable-background-networking",
            "--disable-component-update",
        ]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        expect.set_options(timeout=60_000)
        yield browser.new_page(viewport={"width": 1366, "height": 768})
        browser.close()


def test_from_a_bare_folder_through_a_restart_to_predicted_masks(tmp_path, scenes, bare, page):
    run, errors, requested = tmp_path / "run", [], []
    page.on("pageerror", errors.append)
    page.on("request", lambda request: requested.append(request.url))

    def is_sky(name):
        return np.array(Image.open(next(scenes.glob(f"masks/*/{name}")))) == 0

    for path in sorted(bare.glob("train*"))[4:]:
        path.unlink()  # The person at the keyboard needs a mask to go by.

    def wait_for(count):
        expect(page.locator("#progress")).to_contain_text(re.compile(f"^{count} answers"))

    def answer(first, last):
        for count in range(first, last + 1):
            name, x, y = re.fullmatch(r"(.*) at \((\d+), (\d+)\)", page.inner_text("#path")).groups()
            page.keyboard.press("1" if is_sky(name)[int(y), int(x)] else "2")
            wait_for(count)

    with labelling(bare, run) as address:
        page.goto(address)
        expect(page.locator("#prompt")).to_contain_text("first class")
        for count, name in enumerate((SKY, "ground"), 1):
            page.keyboard.press("n")
            page.keyboard.type(f"{name}\n")
            expect(page.locator(".name")).to_have_count(count)
        assert page.locator(".name").all_inner_texts() == [SKY, "ground"]
        answer(1, 30)
        asked = page.inner_text("#path")
        page.keyboard.press("x")
        wait_for(31)
        page.keyboard.press("u")
        wait_for(30)
        assert page.inner_text("#path") == asked and page.locator("#prediction").is_hidden()
    assert len(read_points(run / "points.csv")) == 30

    with labelling(bare, run) as address:
        page.goto(address)
        expect(page.locator("#show-prediction")).to_be_enabled()
        answer(31, 40)
        page.keyboard.press("b")
        expect(page.locator("#prediction")).to_be_visible()
        while page.inner_text("#path").split()[0] in tiny.read(run / "pool.json")["held_out"]:
            page.click("#next")
            page.wait_for_timeout(300)
        page.click("#whole", position={"x": 2, "y": 2})
        page.keyboard.press("1")
        wait_for(41)
        assert read_points(run / "points.csv")[-1][1:] == (0, 0, SKY)
        page.keyboard.press("r")
        expect(page.locator("#prompt")).to_contain_text("1 of 41")
    assert not errors and all(url.startswith("http://127.0.0.1:") for url in requested)

    model, trainer = {"lr": 0.02, "ema_decay": 0.5, "warmup": 0.5}, {"max_steps": 40}
    tiny.run(
        "fit", *tiny.config(tmp_path / "fit", "Cached", bare, model, trainer=trainer), "--labels_from", run
    )
    tiny.run(
        "predict",
        "--ckpt_path",
        tmp_path / "fit/checkpoints/best.ckpt",
        "--input",
        bare,
        "--output",
        tmp_path / "out",
    )
    agreement = [
        (np.array(Image.open(path)) == 0) == is_sky(path.name) for path in tmp_path.glob("out/*.png")
    ]
    assert np.mean(agreement) > 0.8
