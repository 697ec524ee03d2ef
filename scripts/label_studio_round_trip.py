"""Two labelling rounds on generated scenes, and a ring-shaped mask, through a real Label Studio.

    python -m venv /tmp/label-studio && /tmp/label-studio/bin/pip install label-studio
    pip install playwright  # and Chromium on PATH
    python scripts/label_studio_round_trip.py /tmp/label-studio/bin/label-studio OUTPUT

The server listens on loopback only. A browser plays the annotator, and leaves screenshots in OUTPUT.
"""

import argparse
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image
from playwright.sync_api import Page, sync_playwright

REPOSITORY = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(REPOSITORY))

from semiseg.datasets.scenes import write_scenes  # noqa: E402
from semiseg.io.files import read_json, write_json  # noqa: E402
from semiseg.labeling import brush  # noqa: E402
from semiseg.labeling.pack import pack_query  # noqa: E402
from semiseg.runs.folder import RunFolder  # noqa: E402
from semiseg.runs.pool import Pool  # noqa: E402
from semiseg.workflows.import_labels import import_labels  # noqa: E402

USER = "annotator@example.com"
LABELED = 12
BUDGET = 4


class Studio:
    """A logged-in browser, and the server's API for what is done once per project."""

    def __init__(self, page: Page, token: str) -> None:
        self.page, self.token = page, token

    def call(self, path: str, body: Any = None) -> Any:
        headers = {"Authorization": f"Token {self.token}"}
        method = "GET" if body is None else "POST"
        response = self.page.request.fetch(f"/api/{path}", method=method, data=body, headers=headers)
        assert response.ok, f"{path}: {response.status} {response.text()}"
        return response.json()

    def create_project(self, title: str, config: Path) -> int:
        project = self.call("projects/", {"title": title, "label_config": config.read_text("utf-8")})["id"]
        self.call("storages/localfiles/", {"project": project, "path": str(config.parent / "images")})
        return int(project)

    def start_labelling(self, project: int, tasks: Path) -> None:
        self.call(f"projects/{project}/import", read_json(tasks))
        self.page.goto(f"/projects/{project}/data?labeling=1")

    def finish_task(self, button: str, screenshot: Path, paint: bool = False) -> None:
        self.page.locator("canvas").first.wait_for()
        self.page.wait_for_timeout(3000)  # brushes are decoded after the image has loaded
        self.page.screenshot(path=screenshot)
        if paint:
            self.page.locator(".lsf-label").nth(1).click()  # a stroke of field across the sky
            box = self.page.locator("canvas").first.bounding_box()
            assert box
            self.page.mouse.move(box["x"] + 0.1 * box["width"], box["y"] + 0.1 * box["height"])
            self.page.mouse.down()
            self.page.mouse.move(box["x"] + 0.9 * box["width"], box["y"] + 0.1 * box["height"], steps=10)
            self.page.mouse.up()
            self.page.wait_for_timeout(1000)
        with self.page.expect_response(lambda r: "/annotations" in r.url and r.request.method == "POST"):
            self.page.get_by_role("button").filter(has_text=button).first.click()

    def export(self, project: int, path: Path) -> Path:
        write_json(path, self.call(f"projects/{project}/export?exportType=JSON"))
        return path


@contextmanager
def open_studio(executable: Path, output: Path) -> Iterator[Studio]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    password, token = secrets.token_hex(12), secrets.token_hex(20)
    settings = {
        "COLLECT_ANALYTICS": "false",
        "SENTRY_DSN": "",
        "FRONTEND_SENTRY_DSN": "",
        "LATEST_VERSION_CHECK": "false",
        "FEATURE_FLAGS_OFFLINE": "true",
        "LABEL_STUDIO_BASE_DATA_DIR": str(output / "server"),
        "LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED": "true",
        "LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT": str(output / "run" / "to_label"),
    }
    command = [str(executable), "start", "--no-browser", "--internal-host", "127.0.0.1", "--port", str(port)]
    command += [
        "--username",
        USER,
        "--password",
        password,
        "--user-token",
        token,
        "--enable-legacy-api-token",
    ]
    with (output / "server.log").open("w") as log:
        server = subprocess.Popen(command, env=os.environ | settings, stdout=log, stderr=log)
    try:
        while not _listens(port):
            assert server.poll() is None, f"Label Studio stopped; see {output / 'server.log'}"
            time.sleep(1)
        with sync_playwright() as playwright:
            address = f"http://127.0.0.1:{port}"
            browser = playwright.chromium.launch(
                executable_path=shutil.which("chromium"),
                args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
            )
            page = browser.new_page(base_url=address, viewport={"width": 1300, "height": 900})
            page.set_default_timeout(90_000)
            page.goto("/user/login/")
            page.fill("#email", USER)
            page.fill("#password", password)
            with page.expect_navigation():
                page.keyboard.press("Enter")
            yield Studio(page, token)
    finally:
        server.terminate()
        server.wait()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def semiseg(*arguments: object) -> None:
    subprocess.run([sys.executable, REPOSITORY / "train.py", *map(str, arguments)], check=True)


def imported_mask(pool: Pool, path: str) -> np.ndarray:
    return np.array(Image.open(pool.imported_masks()[path]))


def matches_prediction(pool: Pool, task: dict[str, Any]) -> bool:
    mask = imported_mask(pool, task["data"]["name"])
    expected = np.zeros_like(mask)
    for region in task["predictions"][0]["result"]:
        inside = brush.decode_alpha(bytes(region["value"]["rle"]), mask.shape[1], mask.shape[0]) > 127
        expected[inside] = pool.classes.index(region["value"]["brushlabels"][0])
    return bool((mask == expected).all())


def two_rounds(studio: Studio, output: Path) -> None:
    """In each round one task is corrected, one is skipped, and the others are accepted."""
    data, run = output / "scenes", output / "run"
    write_scenes(data, labeled=LABELED, unlabeled=40, val=6, test=0)
    project = None
    asked: list[str] = []
    for number in (1, 2):
        fit = output / f"fit_{number}"
        options = ["--trainer.max_steps", 60, *(["--labels_from", run] if asked else [])]
        semiseg("fit", "--config", "quickstart", "--data.root", data, "--run_dir", fit, *options)
        assert read_json(fit / "metrics.json")["images/labeled"] == LABELED + (number - 1) * (BUDGET - 1)
        checkpoint = fit / "checkpoints" / "last.ckpt"
        choice = ["--strategy", "auto", "--budget", BUDGET, "--format", "label_studio"]
        semiseg("select", *choice, "--data.root", data, "--run_dir", run, "--ckpt_path", checkpoint)
        tasks_file = max((run / "to_label").glob("query_*_tasks.json"))
        tasks = read_json(tasks_file)
        project = project or studio.create_project(
            "Scenes", Path(str(tasks_file).replace("_tasks.json", "_config.xml"))
        )
        studio.start_labelling(project, tasks_file)
        for rank in range(1, BUDGET + 1):
            screenshot = output / f"round_{number}_task_{rank}.png"
            studio.finish_task("Skip" if rank == BUDGET else "Submit", screenshot, paint=rank == 1)
        semiseg("import", studio.export(project, output / f"export_{number}.json"), "--run_dir", run)

        pool = Pool.load(RunFolder(run))
        asked += [task["data"]["name"] for task in tasks]
        assert len(set(asked)) == number * BUDGET, "an image was asked for twice"
        assert [pool.entries[path].status for path in asked[-BUDGET:]] == ["done"] * (BUDGET - 1) + [
            "skipped"
        ]
        assert [matches_prediction(pool, task) for task in tasks[:-1]] == [False] + [True] * (BUDGET - 2)
        print(f"Round {number}: {len(pool.imported_masks())} labels imported so far.")


def ring(studio: Studio, output: Path) -> None:
    """An off-centre ring on a photo that is stored sideways must come back pixel for pixel."""
    root, run, name = output / "photos", output / "ring_run", "phone photos/사진 1.jpg"
    rows, columns = np.mgrid[:300, :200]
    mask = (abs(np.hypot(rows - 90, columns - 80) - 50) < 12).astype(np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    (root / name).parent.mkdir(parents=True)
    Image.fromarray(np.rot90(90 + 120 * mask)).save(root / name, exif=exif)
    pool = Pool(RunFolder(run), classes=["background", "ring"])
    pool.ask(root, [name], 0)
    pool.save()
    pack = pool.run.pack = output / "run" / "to_label"  # the only folder that the server may read
    pack_query(
        "label_studio", [(name, 1.0)], root=root, classes=pool.classes, predict=lambda _: mask, run=pool.run
    )

    prefix = str(max(pack.glob("query_*_tasks.json"))).removesuffix("_tasks.json")
    project = studio.create_project("Ring", Path(f"{prefix}_config.xml"))
    studio.start_labelling(project, Path(f"{prefix}_tasks.json"))
    studio.finish_task("Submit", output / "ring.png")
    import_labels(str(studio.export(project, output / "export_ring.json")), str(run))
    assert (imported_mask(Pool.load(pool.run), name) == mask).all()
    print("The ring came back exactly.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("label_studio", type=Path, help="the label-studio executable")
    parser.add_argument("output", type=Path, help="a new folder")
    arguments = parser.parse_args()
    output = arguments.output.resolve()
    output.mkdir(parents=True)
    with open_studio(arguments.label_studio, output) as studio:
        two_rounds(studio, output)
        ring(studio, output)


if __name__ == "__main__":
    main()
