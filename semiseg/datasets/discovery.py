"""Turns the root, list files, folders and exports into sets of images with their labels."""

import logging
import os
from pathlib import Path

from semiseg.datasets import benchmarks
from semiseg.datasets.layout import folder_of, scan
from semiseg.datasets.lists import FileIndex, read_list
from semiseg.datasets.masks import Drawing
from semiseg.datasets.problems import Problems, some
from semiseg.datasets.source import DataSource
from semiseg.errors import UserError
from semiseg.labeling import Export, read_export

EXPORT_SUFFIXES = (".json", ".xml", ".zip")
log = logging.getLogger(__name__)


class Finder:
    """Knows every image of a dataset and where its label is, without opening either."""

    def __init__(
        self, root: Path, source: DataSource, problems: Problems, export: Path | None = None
    ) -> None:
        self.root, self.source, self.problems = root, source, problems
        self.layout = layout = scan(root)
        own_classes = bool(source.classes or source.mask_values or layout.class_files)
        self.dataset = source.dataset or benchmarks.recognise(root, layout, own_classes)
        self.splits = benchmarks.arrange(self.dataset, root, layout) if self.dataset else {}
        """The dataset's own splits."""
        self.images = layout.images
        self.labels: dict[str, str | Drawing] = dict(layout.masks)
        """Each image's mask file, relative to the root, or its annotation."""
        self.export_classes: list[tuple[str, ...]] = []
        self._absent: dict[str, str] = {}
        self._image_index = FileIndex(root, self.images, by_name=bool(self.dataset))
        self._file_index = FileIndex(root, layout.files)
        if self.dataset:
            log.info(f"Recognised {self.dataset} in its official layout.")
            for path in (
                benchmarks.coco_annotations(root) if self.dataset == "coco" and not self.labels else ()
            ):
                self._read_export(path)
        else:
            self._find_ordinary(export)

    def _find_ordinary(self, export: Path | None) -> None:
        layout = self.layout
        for image in self.images:
            if split := folder_of(image).split:
                self.splits.setdefault(split, set()).add(image)
        if export:
            self.labels = {}
            self._read_export(export)
            return
        try:
            if found := self._export_in(self.root, layout.has_exports):
                self._weigh(found)
        except UserError:
            if self.source.labeled is None:  # Otherwise the user has said which of the files to read.
                raise
        if masks := {image: mask for image, mask in self.labels.items() if isinstance(mask, str)}:
            log.info(
                f"Recognised {len(masks)} images with masks, such as {min(masks)} with {masks[min(masks)]}."
            )

    def _weigh(self, export: Export) -> None:
        """Take the labels of an export in the root, besides the mask files there."""
        masks = self.layout.masks
        if "CVAT segmentation masks" in export.format:  # Then these are the export's own files.
            masks = {image: mask for image, mask in masks.items() if "SegmentationClass/" not in mask}
        self.labels = dict(masks)
        drawn = {self._relative(item.image) for item in export.images if item.image}
        if not masks or not drawn <= masks.keys():  # Masks made from the export are enough.
            self._adopt(export, self.root)

    def _relative(self, path: Path | str) -> str:
        return Path(os.path.relpath(path, self.root)).as_posix()

    def _export_in(self, path: Path, likely: bool = True) -> Export | None:
        keep_blank = self.source.keep_blank or self.dataset == "coco"
        return read_export(path, self.root, self.source.unpainted, keep_blank) if likely else None

    def _read_export(self, path: Path) -> set[str]:
        if (export := self._export_in(path)) is None:
            raise UserError(f"{path} is not an export of CVAT, COCO, Label Studio or Labelme.")
        return self._adopt(export, path)

    def _adopt(self, export: Export, path: Path) -> set[str]:
        log.info(f"Recognised {export.format} with {len(export.images)} annotated images in {path}.")
        self.export_classes.append(tuple(export.classes))
        images, classes = set(), tuple(export.classes)
        for annotated in export.images:
            if annotated.image is not None:
                images.add(image := self._relative(annotated.image))
                self.labels[image] = Drawing(annotated, classes)
                self.layout.contested.pop(image, None)
                if annotated.split and not any(image in members for members in self.splits.values()):
                    self.splits.setdefault(annotated.split, set()).add(image)
        if lost := [annotated.name for annotated in export.images if annotated.image is None]:
            report = self.problems.warnings if images else self.problems.errors
            report.append(
                f"{path} annotates images that are not in {self.root}: {some(lost)}. Copy them there."
            )
        self.layout.orphans = []
        self.images |= images
        return images

    def _read_list(self, path: Path, report: list[str]) -> set[str]:
        images, masks, missing = set(), set(), []
        for number, written, mask in read_list(path):
            found = self._image_index.find(written)
            if not found:
                missing.append(f"{written} (line {number})")
                continue
            if len(found) > 1:
                report.append(f"{path}, line {number}: {written} may be {some(found)}. Give its path.")
                continue
            images.add(image := found[0])
            files = [file for file in self._file_index.find(mask) if file != image] if mask else []
            if len(files) == 1:
                masks.add(files[0])
                self.labels[image] = files[0]
                self.layout.contested.pop(image, None)
            elif mask and not self.dataset:  # The peers' lists name masks that their scripts make.
                self.labels.pop(image, None)
                self._absent[image] = mask
        if missing:
            report.append(
                f"{path} names {len(missing)} images that are not in {self.root}: {some(missing)}. "
                "Paths in a list are relative to --data.root."
            )
        if unrecognised := masks & self.images:  # Their folder's other files are masks too.
            folders = {os.path.dirname(path) for path in unrecognised} - {
                os.path.dirname(path) for path in images
            }
            self.images -= unrecognised | {path for path in self.images if os.path.dirname(path) in folders}
        self.images |= images
        return images

    def _read_folder(self, folder: Path, labelled: bool) -> set[str]:
        prefix = f"{self._relative(folder)}/".removeprefix("./")
        images = {image for image in self.images if image.startswith(prefix)}
        images |= {image for image, mask in self.layout.masks.items() if mask.startswith(prefix)}
        if images and (not labelled or not images.isdisjoint(self.labels)):
            return images
        layout = scan(folder)
        if not images:  # Outside the root, or in a folder that the search passes over.
            images = {prefix + image for image in layout.images}
            self.images |= images
            self.layout.class_files += [prefix + path for path in layout.class_files]
        if labelled and (export := self._export_in(folder, layout.has_exports)):
            return images | self._adopt(export, folder)
        self.labels |= {prefix + image: prefix + mask for image, mask in layout.masks.items()}
        return images

    def _read_setting(self, name: str, path: Path) -> set[str]:
        if path.is_dir():
            return self._read_folder(path, labelled=name != "unlabeled")
        if not path.is_file():
            raise UserError(f"--data.{name}: there is no {path}. A relative path starts at --data.root.")
        if path.suffix.lower() in EXPORT_SUFFIXES:
            return self._read_export(path)
        return self._read_list(path, self.problems.errors)

    def _path_of(self, setting: str) -> Path:
        return self.root / os.path.expanduser(setting.replace("\\", "/"))

    def is_list(self, setting: str) -> bool:
        path = self._path_of(setting)
        return path.is_file() and path.suffix.lower() not in EXPORT_SUFFIXES

    def _report_maskless(self, images: set[str], where: str, strict: bool) -> None:
        bare = sorted(images - self.labels.keys())
        if named := [f"{i} ({self._absent[i]} is missing)" if i in self._absent else i for i in bare]:
            report = self.problems.errors if strict else self.problems.warnings
            report.append(
                f"{len(bare)} images of {where} have no mask: {some(named)}. Add it, or take them out."
            )

    def given(self, name: str) -> set[str] | None:
        """The images of the setting `name`, or None if it is not set."""
        if (setting := getattr(self.source, name)) is None:
            return None
        path = self._path_of(setting)
        images = self._read_setting(name, path)
        if name != "unlabeled":
            strict = not path.is_dir() or images.isdisjoint(self.labels)
            if strict or name != "labeled":
                self._report_maskless(images, f"--data.{name} {setting}", strict)
        if not images and name in ("val", "test"):
            self.problems.errors.append(f"--data.{name} {setting} holds no image.")
        return images

    def own(self, name: str, overridden: bool) -> set[str] | None:
        """The dataset's own set of this name, from a list file or else from its folders."""
        if not (lists := self.layout.lists.get(name)):
            images = self.splits.get(name)
            if images and name in ("val", "test") and not overridden and not images.isdisjoint(self.labels):
                self._report_maskless(images, f"the {name} split", strict=False)
            return images
        if overridden:
            return self._read_list(self.root / lists[0], [])
        log.info(f"Using {lists[0]}.")
        # Tools write ImageSets for a whole task, even when only part of it is exported.
        strict = "imagesets" not in lists[0].lower()
        images = self._read_list(
            self.root / lists[0], self.problems.errors if strict else self.problems.warnings
        )
        if name == "train":  # Those listed without a mask are the pool.
            self._report_maskless(images & self._absent.keys(), lists[0], strict=False)
        elif name != "unlabeled":
            self._report_maskless(images, lists[0], strict and not images.isdisjoint(self._absent))
        return images
