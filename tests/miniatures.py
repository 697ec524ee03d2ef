"""Tiny trees in the official layout of each benchmark, with 8 training and 2 validation images."""

import json
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.io import savemat

from semiseg.datasets.benchmarks import CLASSES
from semiseg.io.pictures import PALETTE, write_mask

HEIGHT, WIDTH = 48, 64
SPLITS = ["train"] * 8 + ["val"] * 2


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def scene(seed, values=(0, 1, 2, 255)):
    """A photo and its mask: a ground, two boxes of 192 and 128 pixels, and two rows of the last value."""
    ground, first, second, void = values
    mask = np.full((HEIGHT, WIDTH), ground, np.uint8)
    mask[4:16, seed % 16 : seed % 16 + 16] = first
    mask[24:32, 32 + seed % 16 : 48 + seed % 16] = second
    mask[-2:] = void
    noise = np.random.default_rng(seed).integers(0, 60, (HEIGHT, WIDTH, 3), np.uint8)
    return PALETTE[mask] // 2 + noise, mask


def _voc(root: Path):
    voc, sbd = root / "VOCdevkit/VOC2012", root / "benchmark_RELEASE/dataset"
    (voc / "ImageSets/Segmentation").mkdir(parents=True)
    (sbd / "cls").mkdir(parents=True)
    names = [f"2008_{number:06d}" for number in range(11)]
    for number, name in enumerate(names):
        image, mask = scene(number, (0, 15, 20, 255))
        save(voc / f"JPEGImages/{name}.jpg", image)  # The last has no mask, like most of VOC.
        if number in (0, 1, 2, 3, 8, 9):
            write_mask(voc / f"SegmentationClass/{name}.png", mask)
        if 3 <= number <= 8:  # SBD overlaps both of VOC's sets.
            save(sbd / f"img/{name}.jpg", image)
            savemat(sbd / f"cls/{name}.mat", {"GTcls": {"Segmentation": mask * (mask != 255)}})
    (voc / "ImageSets/Segmentation/train.txt").write_text("\n".join(names[:4]) + "\n")
    (voc / "ImageSets/Segmentation/val.txt").write_text("\n".join(names[8:10]) + "\n")


def _cityscapes(root: Path):
    for number, split in enumerate([*SPLITS, "test"]):
        image, mask = scene(number, (0, 0, 0, 1) if split == "test" else (7, 26, 33, 1))
        frame = f"{split}/{split}town/{split}town_{number:06d}_000019"
        save(root / f"leftImg8bit/{frame}_leftImg8bit.png", image)
        save(root / f"gtFine/{frame}_gtFine_labelIds.png", mask)
        save(root / f"gtFine/{frame}_gtFine_color.png", PALETTE[mask])
        save(root / f"gtFine/{frame}_gtFine_instanceIds.png", mask.astype(np.uint16) * 1000)


def _ade20k(root: Path):
    for number, split in enumerate(SPLITS):
        image, mask = scene(number, (1, 3, 150, 0))
        name = f"{'training' if split == 'train' else 'validation'}/ADE_{split}_{number:08d}"
        save(root / f"images/{name}.jpg", image)
        save(root / f"annotations/{name}.png", mask)


def _coco(root: Path):
    # COCO's category ids have gaps.
    ids = [i for i in range(1, 91) if i not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
    categories = [{"id": i, "name": name} for i, name in zip(ids, CLASSES["coco"][1:], strict=True)]
    files = {split: {"images": [], "annotations": [], "categories": categories} for split in SPLITS}
    for number, split in enumerate(SPLITS):
        name, file = f"{number:012d}.jpg", files[split]
        save(root / f"{split}2017/{name}", scene(number, (0, 1, 80, 0))[0])
        file["images"].append({"id": number, "file_name": name, "height": HEIGHT, "width": WIDTH})
        for category, left, top, bottom in ((1, number, 4, 16), (90, 32 + number, 24, 32)):
            polygon = [left, top, left + 16, top, left + 16, bottom, left, bottom]
            shape = {"category_id": category, "iscrowd": 0, "segmentation": [polygon]}
            file["annotations"].append({"id": 100 * number + category, "image_id": number, **shape})
    (root / "annotations").mkdir()
    for split, content in files.items():
        (root / f"annotations/instances_{split}2017.json").write_text(json.dumps(content))


def _camvid(root: Path):
    for number, split in enumerate([*SPLITS, "test", "test"]):
        image, mask = scene(number, (3, 0, 10, 11))
        name = f"0001TP_{number:06d}.png"
        save(root / split / name, image)
        save(root / f"{split}annot" / name, mask)
        with (root / f"{split}.txt").open("a") as file:
            file.write(f"/SegNet/CamVid/{split}/{name} /SegNet/CamVid/{split}annot/{name}\n")


def make_miniature(dataset: str, root: Path) -> None:
    makers = {"voc": _voc, "cityscapes": _cityscapes, "ade20k": _ade20k, "coco": _coco, "camvid": _camvid}
    makers[dataset](Path(root))
