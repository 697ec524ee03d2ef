"""What `distill` keeps of a model, and whether `report` finds wrong labels."""

import random
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
from bench import DEFAULT, LABELS, NO_PROGRESS_BAR, ONE_NETWORK, SPLITS, TITLES, Bench, Tables, image_of
from PIL import Image
from runner import Result, scores
from tables import Runs, cell, figures, markdown, mean_and_spread

from semiseg.io.files import read_json
from semiseg.model import Model
from semiseg.runs.folder import RunFolder
from semiseg.workflows.reviewing import find_suspects, labeled_images

CHECKED_MASKS = 50
FAULTS = ("swap", "shift", "missing", "swap", "shift")
SMALLEST_OBJECT = 0.01
"""Only a mask with an object on this share of its pixels is spoiled."""
SHIFT = 0.1
# The list uses only the encoder, which the default does not train.
UNTRAINED = (
    *ONE_NETWORK,
    *(f"--trainer.{limit}=1" for limit in ("max_steps", "limit_val_batches", "limit_test_batches")),
)


def _comparison(run: RunFolder) -> Result:
    compared = read_json(run.distillation)
    return scores(run) | {
        f"{model}/{key}": compared[model][key] for model in compared for key in ("miou", "megabytes")
    }


def students(bench: Bench) -> Tables:
    """Each default run's student."""

    def distill(dataset: str, split: int) -> Result:
        name = f"default/{dataset}_{split}"
        words = bench.fit_words(name, dataset, bench.split(dataset, split), DEFAULT)
        teacher = bench.runner.folder_of(name, words).best
        command = ["distill", "--config=distill", f"--ckpt_path={teacher}", NO_PROGRESS_BAR]
        return bench.runner.run(
            f"student/{dataset}_{split}", command, measure=_comparison, needs=(name, words)
        )

    queued = {(each, split): bench.runner.later(distill, each, split) for split in SPLITS for each in LABELS}
    runs = [[queued[each, split] for split in SPLITS] for each in LABELS]

    def kept(runs: Runs) -> str:
        pairs = zip(figures(runs, "student/miou"), figures(runs, "teacher/miou"), strict=True)
        return f"{mean_and_spread([100 * student / teacher for student, teacher in pairs], '.1f')}%"

    def tables() -> dict[str, str]:
        rows = [
            ["The student's test mIoU", *(cell(each, "student/miou") for each in runs)],
            ["As a share of its teacher's", *map(kept, runs)],
        ]
        return {"students": markdown(["", *TITLES], rows)}

    return tables


def _spoil(mask: np.ndarray, fault: str) -> np.ndarray | None:
    """Spoil the smallest class that has a large enough object, or return None if there is none."""
    values, areas = np.unique(mask, return_counts=True)
    commonest, *others = values[np.argsort(-areas)]
    for value in reversed(others):
        _, objects, sizes, _ = cv2.connectedComponentsWithStats((mask == value).astype(np.uint8))
        largest = 1 + sizes[1:, cv2.CC_STAT_AREA].argmax()
        if sizes[largest, cv2.CC_STAT_AREA] < SMALLEST_OBJECT * mask.size:
            continue
        if fault == "shift":
            return np.roll(mask, [round(SHIFT * side) for side in mask.shape], axis=(0, 1))
        if fault == "missing":
            return np.where(objects == largest, commonest, mask)
        other = next((each for each in others if each != value), commonest)
        return np.select([mask == value, mask == other], [other, value], mask)
    return None


def _with_spoiled_masks(bench: Bench, dataset: str, seed: int) -> tuple[list[str], dict[str, str]]:
    """Return 50 lines of a list of labels, and the fault of each image whose mask was replaced."""
    lines, faults = [], {}
    for line in random.Random(seed).sample(bench.lines(dataset, "train"), CHECKED_MASKS):
        image = image_of(line)
        if len(faults) < len(FAULTS):
            mask = np.array(Image.open(bench.data / dataset / line.removeprefix(image).strip()).convert("L"))
            if dataset == "magnetic_tile":  # Its edges are soft.
                mask = np.uint8(255) * (mask >= 128)
            is_void = mask == 255 if dataset == "camvid" else np.zeros_like(mask, bool)
            fault = FAULTS[len(faults)]
            if (
                spoiled := _spoil(np.where(is_void, np.bincount(mask[~is_void]).argmax(), mask), fault)
            ) is not None:
                path = (
                    bench.runner.folder
                    / f"lists/suspects/{dataset}_{seed}/{len(faults)}/{Path(image).stem}.png"
                )
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(np.where(is_void, mask, spoiled).astype(np.uint8)).save(path)
                line, faults[image] = f"{image}\t{path}", fault
        lines.append(line)
    return lines, faults


def _suspects(run: RunFolder) -> Result:
    model = Model(run.best, resolution="keep")
    labeled, _, _ = labeled_images(model, run, root=None)
    return {"suspects": [each.path for each in find_suspects(model, labeled)]}


def suspects(bench: Bench) -> Tables:
    """How many of five spoiled masks among fifty are in the report's list of suspects."""

    def faults_found(dataset: str, seed: int) -> list[str]:
        lines, faults = _with_spoiled_masks(bench, dataset, seed)
        run = bench.fit(f"suspects/{dataset}_{seed}", dataset, lines, UNTRAINED, measure=_suspects)
        return [fault for image, fault in faults.items() if image in run["suspects"]]

    runs = [[bench.runner.later(faults_found, dataset, seed) for seed in SPLITS] for dataset in LABELS]

    def row(title: str, draws: Runs) -> list[str]:
        found = [draw.result() for draw in draws]
        totals = Counter(fault for each in found for fault in each)
        by_fault = [f"{totals[fault]} of {count * len(draws)}" for fault, count in Counter(FAULTS).items()]
        return [title.partition(",")[0], ", ".join(str(len(each)) for each in found), *by_fault]

    header = ["", "Found in each draw, of 5", "Swaps", "Shifts", "Missing objects"]
    return lambda: {"suspects": markdown(header, map(row, TITLES, runs, strict=True))}
