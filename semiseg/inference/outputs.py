"""Which images `predict` reads, and where their masks may go."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from semiseg.errors import UserError
from semiseg.io.folders import find_files
from semiseg.io.images import is_image, is_mosaic
from semiseg.io.predicted import BY_PRODUCTS, LIST_NAME, Predictions
from semiseg.io.stacks import count_pages, split_pages


@dataclass
class Plan:
    """What to do with each file."""

    masks: dict[Path, Path] = field(default_factory=dict)
    """The mask file of each image that gets one."""
    names: dict[Path, Path] = field(default_factory=dict)
    """Each image's path from its input folder."""
    kept: list[Path] = field(default_factory=list)
    """Mask files that are a person's work."""
    not_images: list[Path] = field(default_factory=list)


def plan_outputs(inputs: Sequence[Path], folder: Path, bands: int, pages: str | None) -> Plan:
    """Give each image a mask file. Nothing but an untouched prediction is ever written over.

    Args:
        inputs: Images and folders.
        folder: Where the masks go.
        bands: The model's. A TIFF with another number of pages is a stack of images.
        pages: The run's `data.pages`, which overrules that.
    """
    if any(source.resolve() == folder.resolve() for source in inputs):
        raise UserError(
            f"--output {folder} is the input, where masks would lie among images. Give another folder."
        )
    plan, predictions = Plan(), Predictions(folder)
    names = plan.names
    for file, name in _name_files(inputs).items():
        if not is_image(file.name) and file not in inputs:
            plan.not_images.append(file)
        elif predictions.may_include(file):  # The output lies within the input.
            continue
        elif _is_stack(file, bands, pages):
            names |= {page: name.with_suffix("") / page.name for page in split_pages(file)}
        else:
            names[file] = name
    if not names:
        raise UserError(f"Found no image in {', '.join(str(source) for source in inputs)}. Check --input.")

    for image, mask in _mask_files(names, folder).items():
        if not mask.exists() or predictions.is_untouched(mask):
            plan.masks[image] = mask
        elif (folder / LIST_NAME).exists():
            plan.kept.append(mask)
        else:
            raise UserError(
                f"{mask} exists, and is not a prediction. Give a new or empty folder as --output."
            )
    return plan


def _name_files(inputs: Sequence[Path]) -> dict[Path, Path]:
    names: dict[Path, Path] = {}
    for source in inputs:
        if not source.exists():
            raise UserError(f"--input {source} does not exist. Give an image or a folder of images.")
        if source.is_dir():
            prefix = Path(source.resolve().name if len(inputs) > 1 else "")
            names |= {
                source / name: prefix / name for name in find_files(source) if not name.endswith(BY_PRODUCTS)
            }
        else:
            names[source] = Path(source.name)
    return names


def _is_stack(file: Path, bands: int, pages: str | None) -> bool:
    count = count_pages(file)
    return count > 1 and (pages == "images" if pages else count != bands)


def _mask_files(names: dict[Path, Path], folder: Path) -> dict[Path, Path]:
    stems = Counter(name.with_suffix("") for name in names.values())
    masks = {}
    for image, name in names.items():
        # a.jpg and a.png would share a.png, so they keep their own suffixes too.
        is_unique = stems[name.with_suffix("")] == 1
        suffix = ".tif" if is_mosaic(image) else ".png"
        masks[image] = folder / (name.with_suffix(suffix) if is_unique else f"{name}{suffix}")
    [(commonest, count)] = Counter(masks.values()).most_common(1)
    if count > 1:
        raise UserError(
            f"{count} inputs would be written to {commonest}. Give their common folder as --input."
        )
    return masks
