"""Pascal VOC, Cityscapes, ADE20K, COCO and CamVid, as their official archives unpack."""

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path

import yaml

from semiseg import IGNORE
from semiseg.datasets.layout import Layout, folder_of
from semiseg.datasets.lists import read_lines
from semiseg.datasets.mask_values import VOC_COLOURS, Meaning, listed
from semiseg.datasets.masks import Survey
from semiseg.datasets.problems import Problems
from semiseg.errors import UserError

CLASSES: dict[str, list[str]] = yaml.safe_load(
    Path(__file__).with_name("benchmark_classes.yaml").read_bytes()
)
CITYSCAPES_IDS = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)
# Many people copy these layouts for their own data, so the files' names must fit as well.
_SIGNATURES = {
    "voc": r"SegmentationClass(Aug)?/20(0[7-9]|1[0-2])_\d{6}\.png$",
    "cityscapes": r"gtFine/\w+/[\w-]+/[\w-]+_\d{6}_\d{6}_gtFine_label(Train)?Ids\.png$",
    "ade20k": r"annotations/(\w+/)?ADE_(train|val)_\d{8}\.png$",
    "coco": r"(train|val)2017/\d{12}\.jpg$",
    "camvid": r"trainannot/(0001TP|0006R0|0016E5)_\w+\.png$",
}
log = logging.getLogger(__name__)


def recognise(root: Path, layout: Layout, own_classes: bool) -> str | None:
    listing = "\n".join(layout.files)
    name = next((name for name, pattern in _SIGNATURES.items() if re.search(pattern, listing, re.M)), None)
    if name in ("voc", "coco") and own_classes:  # Their photos, labelled anew.
        return None
    if name == "coco" and not coco_annotations(root) and not (root / "masks").is_dir():
        return None
    return name


def _ids(path: Path) -> set[str]:
    return {line for _, line in read_lines(path)} if path.is_file() else set()


def _arrange_voc(root: Path, layout: Layout) -> dict[str, set[str]]:
    photos = sorted(path for path in layout.files if "JPEGImages/" in path)
    if not photos:
        raise UserError(
            f"--data.dataset voc: there is no JPEGImages folder in {root}. Point --data.root at VOC2012."
        )
    base = next((path for path in photos if "VOC2012/" in path), photos[0]).partition("JPEGImages/")[0]
    images = {Path(path).stem: path for path in photos if path.startswith(f"{base}JPEGImages/")}
    train, val = (_ids(root / base / f"ImageSets/Segmentation/{name}.txt") for name in ("train", "val"))
    masks = {}
    homes = (root, root / base, root / base / "..", root / base / "../..")
    places = (
        home / name for home in homes for name in ("benchmark_RELEASE/dataset", "dataset", "SBD", "sbd")
    )
    if sbd := next((place for place in places if (place / "cls").is_dir()), None):
        masks = {
            file.stem: Path(os.path.relpath(file, root)).as_posix() for file in sbd.glob("cls/[!.]*.mat")
        }
    for folder in ("SegmentationClassAug/", "SegmentationClass/"):  # VOC's own masks are the finest.
        masks |= {Path(path).stem: path for path in layout.files if path.startswith(base + folder)}
    if not sbd and not (root / base / "SegmentationClassAug").is_dir():
        log.warning(f"SBD was not found. The published splits need its benchmark_RELEASE folder in {root}.")
    layout.images, layout.lists = {*images.values()}, {}
    layout.masks = {images[name]: mask for name, mask in masks.items() if name in images}
    train = (train | masks.keys()) - val
    return {
        split: {images[name] for name in ids & images.keys()}
        for split, ids in (("train", train), ("val", val))
    }


def _arrange_cityscapes(layout: Layout) -> None:
    layout.images = {path for path in layout.files if path.endswith("_leftImg8bit.png")}
    frames = {path.rpartition("/")[2].removesuffix("leftImg8bit.png"): path for path in layout.images}
    layout.masks = {}
    for kind in ("gtFine_labelTrainIds.png", "gtFine_labelIds.png"):
        for path in layout.files:
            if path.endswith(kind) and (image := frames.get(path.rpartition("/")[2].removesuffix(kind))):
                layout.masks[image] = path


def arrange(dataset: str, root: Path, layout: Layout) -> dict[str, set[str]]:
    """Correct `layout` where the benchmark's differs from an ordinary one, and return its splits."""
    layout.orphans, layout.contested = [], {}
    if dataset == "voc":
        return _arrange_voc(root, layout)
    if dataset == "cityscapes":
        _arrange_cityscapes(layout)
    elif dataset == "coco":  # COCO-Stuff's pictures may lie in the same tree.
        layout.masks = {image: mask for image, mask in layout.masks.items() if mask.startswith("masks/")}
    # Only CamVid's test labels are public; the masks of Cityscapes' test set are blank.
    names = ("train", "val", "test") if dataset == "camvid" else ("train", "val")
    splits = {name: {image for image in layout.images if folder_of(image).split == name} for name in names}
    return splits if any(splits.values()) else {"train": set(layout.images)}


def coco_annotations(root: Path) -> list[Path]:
    return sorted(root.glob("annotations/instances_*2017.json"))


def _ade_table(surveys: Mapping[Path, Survey], problems: Problems) -> tuple[str, dict[int, int]]:
    """Official masks count classes from 1, with 0 ignored. Some projects publish them shifted down."""
    raw, twice, shifted = (
        next((path for path, survey in surveys.items() if value in survey.counts), None)
        for value in (150, 254, 255)
    )
    if twice:
        problems.errors.append(
            f"{twice} holds 254: its ADE20K ids were shifted twice. Unpack the official masks."
        )
    elif raw and shifted:
        problems.errors.append(
            f"{raw} holds ADE20K's official ids (150), but {shifted} holds shifted ones (255). "
            "Unpack the official masks again."
        )
    if shifted:
        return "ADE20K ids that are already shifted, so 0 is wall", listed(range(150))
    return "official ADE20K ids, shifted down by one on load", listed(range(1, 151)) | {0: IGNORE}


def meanings(dataset: str, surveys: Mapping[Path, Survey], problems: Problems) -> tuple[Meaning, Meaning]:
    """What the benchmark's official masks mean, and what masks of plain training indices mean."""
    names = CLASSES[dataset]
    advice = f"If this is not {dataset}, name its classes with --data.classes. "
    plain = Meaning("class indices", names, listed(range(len(names))), advice=advice)
    if dataset == "cityscapes":
        description, table = "Cityscapes label ids", dict.fromkeys(range(34), IGNORE) | listed(CITYSCAPES_IDS)
    elif dataset == "ade20k":
        description, table = _ade_table(surveys, problems)
    elif dataset == "camvid":
        description, table = "class indices, with 11 ignored", plain.table | {11: IGNORE}
    elif dataset == "voc":
        colours = {colour: index for colour, index in VOC_COLOURS.items() if index in plain.table}
        description, table = "VOC indices or colours", colours | plain.table
    else:
        return plain, plain
    return Meaning(description, names, table, advice=advice), plain
