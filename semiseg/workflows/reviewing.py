"""Running a fit's model over its own labelled images, to see where it fails and which labels look wrong."""

from collections import Counter
from collections.abc import Iterable, Sequence

import cv2
import numpy as np
import torch
from tqdm import tqdm

from semiseg import IGNORE
from semiseg.datamodules import SegmentationData
from semiseg.datasets.samples import Sample
from semiseg.datasets.split_record import SplitRecord
from semiseg.errors import UserError, first_few
from semiseg.inference.disagreement import Disagreement, suspicion
from semiseg.inference.held_out import held_out_segmenters
from semiseg.inference.streaming import load
from semiseg.inference.tiling import Segmenter
from semiseg.io.legend import with_legend
from semiseg.io.pictures import overlay, resize_mask, to_rgb
from semiseg.model import Model
from semiseg.runs.folder import RunFolder
from semiseg.runs.review import ClassResult, Review, Shown, central_90_percent, resampled_mious
from semiseg.runs.settings import read_settings
from semiseg.runtime import hardware
from semiseg.workflows.scored_images import scan_for_scoring
from semiseg.workflows.stored_data import inherit_settings, pool_of

SUSPECTS_SHOWN = 8
CLASSES_SHOWN = 4
IMAGES_NAMED = 3
FEWEST_TO_RESAMPLE = 5
PANEL_SIDE = 400
POINT_SIDE = 7


def review_run(folder: RunFolder, root: str | None = None) -> Review:
    """Review a run's best checkpoint on the run's data, which may have moved to `root`."""
    if not folder.best.exists():
        raise UserError(f"{folder} has no {folder.best.name}.")
    model = Model(folder.best, resolution="keep")
    labeled, val, test = labeled_images(model, folder, root)
    on_val, on_test = _compare(model, val), _compare(model, test)
    review = Review(labels_checked=len(labeled))

    scored, on_scored = (test, on_test) if test else (val, on_val)
    if len(scored) >= FEWEST_TO_RESAMPLE:
        mious = _resample(on_scored)
        review.interval = central_90_percent(mious)
        if folder.control.is_finished() and folder.control.best.exists():
            control = Model(folder.control.best, resolution="keep")
            review.gain_interval = central_90_percent(mious - _resample(_compare(control, scored)))

    if val:
        review.classes = _class_results(model.classes, val, on_val, labeled)
        by_path = {sample.path: sample for sample in val}
        for result in review.classes[:CLASSES_SHOWN]:
            for path in result.worst_images[:1]:
                reason = f"The worst for {result.name}"
                review.failures.append(_draw(model, _segmenter(model), by_path[path], reason))
    review.suspects = find_suspects(model, labeled)
    return review


def labeled_images(model: Model, folder: RunFolder, root: str | None) -> Sequence[list[Sample]]:
    """Return the run's own training, validation and test images, and none that were labelled later."""
    data = SegmentationData(**inherit_settings({"root": root} if root else {}, model.record.data))
    if model.record.split is None:
        scan_for_scoring(data, model, folder.best, "val")
        return data.catalog.labeled, data.catalog.val, data.catalog.test
    split, pool = SplitRecord(**model.record.split), pool_of(folder.best, data.root)
    rounds = RunFolder(folder.path.parent).rounds_config
    is_simulated = rounds.exists() and read_settings(rounds)["simulate"]
    revealed = [*split.labeled, *split.val] if is_simulated else None
    data.scan(pool, revealed=revealed, spec=model.spec, earlier=split.holdout())
    catalog = data.catalog
    samples = {sample.path: sample for sample in (*catalog.labeled, *catalog.val, *catalog.test)}
    sets = split.labeled, split.val, split.test
    if missing := [path for paths in sets for path in paths if path not in samples]:
        raise UserError(f"{catalog.root} no longer has the labels of {first_few(missing)}.")
    return [[samples[path] for path in paths] for paths in sets]


def _segmenter(model: Model) -> Segmenter:
    return Segmenter(list(model.networks.values()), model.inference, cached=True)


def _predict(model: Model, segmenter: Segmenter, sample: Sample) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the image as the network sees it, and the labels and their confidence at full size."""
    loaded = load(sample.file, model.spec)
    with torch.inference_mode(), hardware.autocast(model.device):
        labels, confidence = segmenter(loaded.image[None].to(model.device), loaded.size, confidence=True)
    return loaded.image.permute(1, 2, 0).numpy(), labels[0].cpu().numpy(), confidence[0].cpu().numpy()


def _disagreement(
    model: Model, segmenter: Segmenter, sample: Sample, unjudged_classes: Sequence[int] = ()
) -> Disagreement:
    _, labels, confidence = _predict(model, segmenter, sample)
    mask = sample.read_mask()
    is_left_out = np.isin(labels, sample.unknown_classes) | np.isin(mask, unjudged_classes)
    return Disagreement.count(
        np.where(is_left_out, np.uint8(IGNORE), mask), labels, confidence, len(model.classes)
    )


def _compare(model: Model, samples: Sequence[Sample]) -> list[Disagreement]:
    return [_disagreement(model, _segmenter(model), sample) for sample in _with_progress(samples)]


def _with_progress(samples: Sequence[Sample]) -> Iterable[Sample]:
    return tqdm(samples, desc="Reviewing", mininterval=1, delay=2)


def _resample(images: Sequence[Disagreement]) -> np.ndarray:
    return resampled_mious([image.intersections_and_unions() for image in images])


def _class_results(
    classes: Sequence[str],
    val: Sequence[Sample],
    on_val: Sequence[Disagreement],
    labeled: Sequence[Sample],
) -> list[ClassResult]:
    confusion = np.zeros((len(classes), len(classes)))
    for image in on_val:
        confusion[image.truth, image.predicted] += image.pixels
    unions = confusion.sum(0) + confusion.sum(1) - confusion.diagonal()
    lost = confusion * (1 - np.eye(len(classes)))
    mistakes = np.array([image.mistakes() for image in on_val])
    training_images = Counter(index for sample in labeled for index in np.unique(sample.read_mask()).tolist())
    results = []
    for index in np.flatnonzero(unions).tolist():
        worst = np.argsort(-mistakes[:, index], kind="stable")[:IMAGES_NAMED]
        result = ClassResult(
            name=classes[index],
            iou=confusion[index, index] / unions[index],
            training_images=training_images[index],
            mistaken_for=classes[int(lost[index].argmax())] if lost[index].any() else None,
            worst_images=[val[position].path for position in worst if mistakes[position, index]],
        )
        results.append(result)
    return sorted(results, key=lambda result: result.iou)


def find_suspects(model: Model, samples: Sequence[Sample]) -> list[Shown]:
    """Return the labels that the others contradict most surely, the likeliest to be wrong first."""
    if len(samples) < 2:
        return []
    segmenters = held_out_segmenters(model.networks[model.record.best], model.spec, samples)
    images = [
        _disagreement(model, segmenter, sample, unjudged_classes=segmenter.unseen_classes)
        for sample, segmenter in zip(_with_progress(samples), segmenters, strict=True)
    ]
    scores = suspicion(images)
    suspects = []
    for position in np.argsort(-scores.sum(1), kind="stable")[:SUSPECTS_SHOWN]:
        if scores[position].any():
            truth, predicted, pixels = images[position].main_mistake(scores[position].argmax())
            reason = (
                f"{pixels:,} pixels are labelled {model.classes[truth]}, "
                f"and look like {model.classes[predicted]}"
            )
            suspects.append(_draw(model, segmenters[position], samples[position], reason))
    return suspects


def _draw(model: Model, segmenter: Segmenter, sample: Sample, reason: str) -> Shown:
    image, labels, _ = _predict(model, segmenter, sample)
    height, width = (max(1, round(side * PANEL_SIDE / max(labels.shape))) for side in labels.shape)
    image = cv2.resize(to_rgb(image), (width, height), interpolation=cv2.INTER_AREA)
    masks = [_visible(sample.read_mask(), (height, width)), resize_mask(labels, (height, width))]
    panels = np.hstack([image, *(overlay(image, mask) for mask in masks)])
    picture = with_legend(panels, model.classes, np.unique(masks).tolist(), "image, label, prediction")
    return Shown(sample.path, reason, picture)


def _visible(mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize a mask. Points and scribbles are thickened, or they would vanish."""
    is_labeled = mask != IGNORE
    if is_labeled.mean() > 0.01:
        return resize_mask(mask, size)
    rows, columns = is_labeled.nonzero()
    small = np.full(size, IGNORE, np.uint8)
    small[rows * size[0] // mask.shape[0], columns * size[1] // mask.shape[1]] = mask[rows, columns]
    return cv2.erode(small, np.ones((POINT_SIDE, POINT_SIDE), np.uint8))
