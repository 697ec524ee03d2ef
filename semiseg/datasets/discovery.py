"""Turning the root, list files, folders and exports into sets of images with their labels."""

import logging
import os
from functools import cached_property
from pathlib import Path

from semiseg.datasets import benchmarks
from semiseg.datasets.classes import NNUNET_SETTINGS
from semiseg.datasets.layout import folder_of, parent_of
from semiseg.datasets.lists import find_listed, read_list
from semiseg.datasets.lookalikes import labeled_differently
from semiseg.datasets.mask_parts import ClassMasks, ObjectMasks
from semiseg.datasets.masks import Annotation, Label
from semiseg.datasets.pairing import EXPORT_SUFFIXES, scan, untouched_predictions
from semiseg.datasets.problems import Problems
from semiseg.datasets.source import DataSource
from semiseg.errors import UserError, first_few
from semiseg.io.predicted import Predictions
from semiseg.labeling import cvat
from semiseg.labeling.annotations import Export
from semiseg.labeling.reader import read_export

log = logging.getLogger(__name__)


class DatasetFiles:
    """Every image of a dataset, and where its label is. Paths are relative to the root.

    Args:
        root: The dataset's folder.
        source: The `--data.*` settings.
        problems: Gets what is found to be wrong.
        export: The export that `--data.root` named, whose labels are then the only ones.
    """

    def __init__(
        self, root: Path, source: DataSource, problems: Problems, export: Path | None = None
    ) -> None:
        self.root, self.source, self.problems = root, source, problems
        self.layout = scan(root, source.mask_patterns())
        has_own_classes = bool(source.classes or source.mask_values or self.layout.class_files)
        self.benchmark = source.dataset or benchmarks.recognise(root, self.layout, has_own_classes)
        self.splits = benchmarks.arrange(self.benchmark, root, self.layout) if self.benchmark else {}
        """The dataset's own splits."""
        self.images = self.layout.images
        self.labels: dict[str, str | Annotation] = dict(self.layout.masks)
        """Each image's mask file or annotation."""
        self.export_classes: list[tuple[str, ...]] = []
        self.other_files_read: set[str] = set()
        """The lists, class tables, exports and stacks that are in use."""
        self.conflicts: dict[str, str] = {}
        """Images with a mask file that an export labels differently, with that export."""
        self.is_nnunet = self._recognise_nnunet()
        self._missing_masks: dict[str, str] = {}
        """The mask that a list names for an image, where there is no such file."""
        if self.benchmark:
            self._find_benchmark_labels()
        else:
            self._find_labels(export)

    def named_set(self, name: str) -> set[str] | None:
        """Return the images of the setting `--data.NAME`, or None if it is not set."""
        setting = getattr(self.source, name)
        if setting is None:
            return None
        path = self._path_of(setting)
        if path.is_dir():
            images = self._read_folder(path, with_labels=name != "unlabeled")
        elif not path.is_file():
            raise UserError(f"--data.{name}: there is no {path}. A relative path starts at --data.root.")
        elif self.is_list(setting):
            images = self._read_list(path, self.problems)
        else:
            images = self._read_export(path)

        # A folder may hold unlabelled images beside the labelled ones.
        needs_every_mask = not path.is_dir() or images.isdisjoint(self.labels)
        if name in ("val", "test") or (name == "labeled" and needs_every_mask):
            self._report_missing_masks(images, f"--data.{name} {setting}", is_error=needs_every_mask)
        if name in ("val", "test") and not images:
            self.problems.errors.append(f"--data.{name} {setting} holds no image.")
        return images

    def own_set(self, name: str, *, overridden: bool) -> set[str] | None:
        """Return the dataset's own set of this name, from a list file or else from its folders.

        The problems of a set that a setting has `overridden` are not reported.
        """
        if name not in self.layout.lists:
            images = self.splits.get(name)
            is_scored = name in ("val", "test") and not overridden
            if images and is_scored and not images.isdisjoint(self.labels):
                self._report_missing_masks(images, f"the {name} split", is_error=False)
            return images

        list_file = self.layout.lists[name][0]
        if overridden:
            return self._read_list(self.root / list_file, Problems())
        log.info(f"Using {list_file}.")
        # Tools write ImageSets for a whole task, even when only part of it is exported.
        is_strict = "imagesets" not in list_file.lower()
        images = self._read_list(self.root / list_file, self.problems, is_strict=is_strict)
        with_missing_mask = images & self._missing_masks.keys()
        if name == "train":  # Those listed without a mask are the pool.
            self._report_missing_masks(with_missing_mask, list_file, is_error=False)
        elif name != "unlabeled":
            self._report_missing_masks(images, list_file, is_error=is_strict and bool(with_missing_mask))
        return images

    def is_list(self, setting: str) -> bool:
        """Tell whether a setting names a list file, and not a folder or an export."""
        path = self._path_of(setting)
        return path.is_file() and path.suffix.lower() not in EXPORT_SUFFIXES

    def label_of(self, image: str) -> Label:
        """Return what an image's label is read from."""
        label, layout = self.labels[image], self.layout
        if not isinstance(label, str):
            return label
        if image in layout.object_masks:
            return ObjectMasks([self.root / mask for mask in layout.object_masks[image]])
        if image in layout.class_masks:
            class_of = {self.root / mask: name for mask, name in layout.class_masks[image].items()}
            return ClassMasks(class_of, self.mask_classes)
        return self.root / label

    def label_files(self, image: str) -> list[str]:
        """Return the mask files of an image's label."""
        if not isinstance(label := self.labels.get(image), str):
            return []
        return list(self.layout.object_masks.get(image) or self.layout.class_masks.get(image) or [label])

    @cached_property
    def mask_classes(self) -> tuple[str, ...]:
        """The classes of the masks that hold one each."""
        names = {name for class_of in self.layout.class_masks.values() for name in class_of.values()}
        return tuple(dict.fromkeys(["background", *(self.layout.class_order or sorted(names))]))

    def relative(self, path: Path) -> str:
        """Return a file's path from the root."""
        return Path(os.path.relpath(path, self.root)).as_posix()

    def _recognise_nnunet(self) -> bool:
        is_nnunet = NNUNET_SETTINGS in self.layout.other_files and (self.root / "imagesTr").is_dir()
        if is_nnunet:
            log.info("Recognised nnU-Net's layout.")
            self.layout.class_files.append(NNUNET_SETTINGS)
            if test := {image for image in self.layout.masks if image.startswith("imagesTs/")}:
                self.splits["test"] = test
        return is_nnunet

    def _find_benchmark_labels(self) -> None:
        log.info(f"Recognised {self.benchmark} in its official layout.")
        if self.benchmark == "coco" and not self.labels:
            for path in benchmarks.coco_annotations(self.root):
                self._read_export(path)

    def _find_labels(self, export: Path | None) -> None:
        for image in self.images:
            if split := folder_of(image).split:
                self.splits.setdefault(split, set()).add(image)
        if export:
            self.labels = {}
            self._read_export(export)
            return
        try:
            if self.layout.may_hold_exports and (found := self._export_in(self.root)):
                self._combine_with_masks(found)
        except UserError:
            if self.source.labeled is None:  # Otherwise the user has said which of the files to read.
                raise
        masks = {image: mask for image, mask in self.labels.items() if isinstance(mask, str)}
        if masks:
            example = min(masks)
            log.info(f"Recognised {len(masks)} images with masks, such as {example} with {masks[example]}.")

    def _combine_with_masks(self, export: Export) -> None:
        """Take the labels of an export in the root, besides the mask files there."""
        masks = self.layout.masks
        if cvat.MASK_FORMAT in export.format:  # Then these are the export's own files.
            masks = {image: mask for image, mask in masks.items() if "SegmentationClass/" not in mask}
        self.labels = dict(masks)
        annotated = {self.relative(item.image): item for item in export.images if item.image}
        if self.source.masks and annotated.keys() & masks.keys():
            return
        differing = labeled_differently(self.root, masks, annotated)
        masks_were_made_from_export = masks and annotated.keys() <= masks.keys() and not differing
        if masks_were_made_from_export:
            self.other_files_read.update(map(self.relative, export.files))
            return
        if differing:
            self.conflicts = {image: self.relative(annotated[image].source) for image in differing}
            return
        self._add_export(export, self.root)

    def _export_in(self, path: Path) -> Export | None:
        keep_blank = self.source.keep_blank or self.benchmark == "coco"
        return read_export(path, self.root, unpainted=self.source.unpainted, keep_blank=keep_blank)

    def _read_export(self, path: Path) -> set[str]:
        export = self._export_in(path)
        if export is None:
            raise UserError(f"{path} is not an export of CVAT, COCO, Label Studio, Labelme or VIA.")
        return self._add_export(export, path)

    def _add_export(self, export: Export, path: Path) -> set[str]:
        log.info(f"Recognised {export.format} with {len(export.images)} annotated images in {path}.")
        self.export_classes.append(tuple(export.classes))
        self.other_files_read.update(map(self.relative, export.files))
        if message := export.undrawn_message():
            self.problems.warnings.append(message)
        images = set()
        for annotated in export.images:
            if annotated.image is None:
                continue
            image = self.relative(annotated.image)
            images.add(image)
            self._set_label(image, annotated)
            has_split = any(image in members for members in self.splits.values())
            if annotated.split and not has_split:
                self.splits.setdefault(annotated.split, set()).add(image)
        if absent := [annotated.name for annotated in export.images if annotated.image is None]:
            self.problems.add(
                f"{path} annotates images that are not in {self.root}: {first_few(absent)}. Copy them there.",
                is_error=not images,
            )
        self.layout.orphans = []
        self.images |= images
        return images

    def _read_list(self, path: Path, problems: Problems, is_strict: bool = True) -> set[str]:
        rows = read_list(path)
        if problems is self.problems:
            self.other_files_read.add(self.relative(path))
        found = find_listed(
            [row.image for row in rows], self.images, root=self.root, by_name_alone=bool(self.benchmark)
        )
        images, written_masks, absent = set(), {}, []
        for row, files in zip(rows, found, strict=True):
            if not files:
                absent.append(f"{row.image} (line {row.line_number})")
            elif len(files) > 1:
                message = f"{path}, line {row.line_number}: {row.image} may be {first_few(files)}."
                problems.add(f"{message} Give its path.", is_error=is_strict)
            else:
                images.add(files[0])
                if row.mask:
                    written_masks[files[0]] = row.mask
        if absent:
            problems.add(
                f"{path} names {len(absent)} images that are not in {self.root}: {first_few(absent)}. "
                "Paths in a list are relative to --data.root.",
                is_error=is_strict,
            )

        masks = self._take_listed_masks(written_masks)
        if taken_for_images := masks & self.images:  # The other files of their folders are masks too.
            folders = {parent_of(mask) for mask in taken_for_images} - {parent_of(image) for image in images}
            self.images -= taken_for_images | {file for file in self.images if parent_of(file) in folders}
        self.images |= images
        return images

    def _take_listed_masks(self, written_masks: dict[str, str]) -> set[str]:
        found = find_listed(
            list(written_masks.values()), self.layout.pictures, root=self.root, other_than=list(written_masks)
        )
        # A list may lead to files that the scan has set aside, or has not seen.
        unseen = {file for files in found for file in files} - (self.layout.pictures - self.images)
        predictions = untouched_predictions(self.root, unseen, Predictions()) | self.layout.predictions
        masks = set()
        for (image, written), files in zip(written_masks.items(), found, strict=True):
            if len(files) == 1 and files[0] not in predictions:
                masks.add(files[0])
                self._set_label(image, files[0])
            elif not self.benchmark:  # The published lists name masks that their authors' scripts make.
                self.labels.pop(image, None)
                self._missing_masks[image] = written
        return masks

    def _read_folder(self, folder: Path, with_labels: bool) -> set[str]:
        prefix = f"{self.relative(folder)}/".removeprefix("./")
        images = {image for image in self.images if image.startswith(prefix)}
        masked_here = {image for image, mask in self.layout.masks.items() if mask.startswith(prefix)}
        for image in masked_here - images:  # The folder of masks was named, which settles it.
            self.conflicts.pop(image, None)
        images |= masked_here
        lacks_labels = with_labels and images.isdisjoint(self.labels)
        names_the_export = with_labels and any(path.startswith(prefix) for path in self.conflicts.values())
        if images and not lacks_labels and not names_the_export:
            return images
        layout = scan(folder)
        if not images:  # It lies outside the root, or in a folder that the search passes over.
            images = {prefix + image for image in layout.images}
            self.images |= images
            self.layout.class_files += [prefix + path for path in layout.class_files]
        if with_labels and layout.may_hold_exports and (export := self._export_in(folder)):
            return images | self._add_export(export, folder)
        self.labels |= {prefix + image: prefix + mask for image, mask in layout.masks.items()}
        for ours, found in (
            (self.layout.object_masks, layout.object_masks),
            (self.layout.ambiguous, layout.ambiguous),
        ):
            ours |= {prefix + image: [prefix + path for path in paths] for image, paths in found.items()}
        for image, class_of in layout.class_masks.items():
            self.layout.class_masks[prefix + image] = {prefix + mask: name for mask, name in class_of.items()}
        return images

    def _set_label(self, image: str, label: str | Annotation) -> None:
        self.labels[image] = label
        for doubts in (
            self.layout.ambiguous,
            self.layout.object_masks,
            self.layout.class_masks,
            self.conflicts,
        ):
            doubts.pop(image, None)

    def _report_missing_masks(self, images: set[str], where: str, is_error: bool) -> None:
        listed = [
            f"{image} ({self._missing_masks[image]} is missing)" if image in self._missing_masks else image
            for image in sorted(images - self.labels.keys())
        ]
        if listed:
            message = f"{len(listed)} images of {where} have no mask: {first_few(listed)}."
            self.problems.add(f"{message} Add the masks, or take the images out.", is_error=is_error)

    def _path_of(self, setting: str) -> Path:
        return self.root / os.path.expanduser(setting.replace("\\", "/"))
