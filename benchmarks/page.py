"""Time the labelling page on a large pool: `python benchmarks/page.py [IMAGES]`. DINOv2-S must be at hand."""

import argparse
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

import numpy as np
from PIL import Image
from scale import TRAIN

from semiseg.datasets.scenes import CLASSES, write_scenes

DISTINCT = 20
"""The pool repeats these images, so that most of its encoding is read from the cache."""
FEWEST_ANSWERS = 300
SECONDS_TO_ANSWER = 0.3
REACH = 48


def write_pool(folder: Path, count: int) -> list[np.ndarray]:
    """Write `folder/pool`, and return the masks of the distinct images."""
    drawn = write_scenes(folder / "drawn", labeled=DISTINCT, unlabeled=0, val=0, test=0, size=(360, 480))
    images = sorted(drawn.glob("images/*/*.png"))
    (folder / "pool").mkdir()
    for index in range(count):
        os.link(images[index % DISTINCT], folder / f"pool/{index}.png")
    return [np.array(Image.open(path)) for path in sorted(drawn.glob("masks/*/*.png"))]


def call(address: str, **body: Any) -> bytes:
    data = json.dumps(body).encode() if body else None
    with urlopen(Request(address, data, {"Content-Type": "application/json"})) as response:
        return response.read()


def next_question(page: str, state: Any = None) -> Any:
    """Return the state once it has a question, after fetching that question's pictures."""
    while not (state and state["questions"]):
        state = json.loads(call(f"{page}/api/state"))
        time.sleep(0.01)
    question = state["questions"][0]
    call(f"{page}/images/{question['image']}/whole")
    call(f"{page}/images/{question['image']}/close/{question['x']}/{question['y']}/{REACH}")
    return state


def answer_questions(page: str, state: Any, masks: list[np.ndarray]) -> list[float]:
    """Answer until the pool is encoded. Return the seconds from each answer to the next question."""
    for name in CLASSES:
        call(f"{page}/api/classes", name=name)
    waits: list[float] = []
    while state["is_encoding"] or len(waits) < FEWEST_ANSWERS:
        time.sleep(SECONDS_TO_ANSWER)
        question = state["questions"][0]
        mask = masks[int(Path(question["path"]).stem) % DISTINCT]
        answer = {key: question[key] for key in ("image", "x", "y")}
        start = time.monotonic()
        reply = call(f"{page}/api/answer", **answer, name=CLASSES[mask[question["y"], question["x"]]])
        state = next_question(page, json.loads(reply))
        waits.append(time.monotonic() - start)
    return waits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=int, nargs="?", default=100_000)
    count = parser.parse_args().images
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SEMISEG_CACHE"] = f"{folder}/cache"
        masks = write_pool(Path(folder), count)
        command = [sys.executable, TRAIN, "label", f"--data.root={folder}/pool", f"--run_dir={folder}/run"]
        start = time.monotonic()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
            try:
                lines = server.stdout or ()
                page = next(found[0] for line in lines if (found := re.search(r"http://[\d.:]+", line)))
                state = next_question(page)
                print(
                    f"The first question, with {count:,} images: {time.monotonic() - start:.1f} s", flush=True
                )
                waits = answer_questions(page, state, masks)
            finally:
                server.kill()
    median, high, longest = 1000 * np.percentile(waits, (50, 95, 100))
    print(f"The next {len(waits)}: median {median:.0f} ms, 95% in {high:.0f} ms, longest {longest:.0f} ms")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20:.1f} GB")


if __name__ == "__main__":
    main()
