"""CVAT: the XML of "CVAT for images 1.1", and the pictures of "Segmentation mask 1.1"."""

import io
import zipfile
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from semiseg import IGNORE
from semiseg.datasets.classes import read_class_table
from semiseg.datasets.mask_values import infer_decoder
from semiseg.datasets.masks import colour_of
from semiseg.datasets.names import split_named_in
from semiseg.datasets.problems import Problems
from semiseg.io.files import atomic_path, read_lines, write_json
from semiseg.io.folders import find_images
from semiseg.labeling.annotations import AnnotatedImage, Export, Regions
from semiseg.labeling.mask_files import Legend, mask_drawings, measure_masks
from semiseg.labeling.pack_items import BLACK, PackItem, hex_colour, tool_labels
from semiseg.labeling.shapes import Dot, Patch, Polygon, Polyline, Shape

MASK_FORMAT = "CVAT segmentation masks"
UNPAINTED_LABEL = "background"
"""CVAT adds this label by itself, and gives it to every pixel that nobody painted."""


@dataclass(frozen=True)
class BoxedRuns:
    """A `Shape` of row-major run lengths within a box, starting outside the mask."""

    runs: str
    left: int
    top: int
    width: int
    height: int

    def rasterise(self, width: int, height: int) -> Patch:
        """Expand the runs."""
        runs = [int(run) for run in self.runs.split(",")]
        box_pixels = self.width * self.height
        if sum(runs) != box_pixels or box_pixels > (width + 1) * (height + 1):
            raise ValueError(f"a mask of {sum(runs)} pixels has a box of {self.width}x{self.height}")
        inside = np.repeat(np.arange(len(runs)) % 2 == 1, runs)
        return Patch(self.left, self.top, inside.reshape(self.height, self.width))


def read_xml(path: Path) -> Export | None:
    """Read an `annotations.xml` of polygons, polylines, masks, boxes and ellipses."""
    root = ElementTree.parse(path).getroot()
    if root.find("track") is not None:
        raise ValueError("it holds video tracks, whereas 'CVAT for images 1.1' is needed")
    images, undrawn = [], Counter[str]()
    for image in root.findall("image"):
        shapes = []
        dots: list[tuple[str, Shape]] = []
        for element in sorted(image, key=lambda element: int(element.get("z_order", 0))):
            if shape := _shape(element):
                shapes.append((element.attrib["label"], shape))
            elif element.tag == "points":
                places = (place.split(",") for place in element.attrib["points"].split(";"))
                dots += [(element.attrib["label"], Dot(float(x), float(y))) for x, y in places]
            else:
                undrawn[element.tag] += 1
        regions = Regions(int(image.attrib["width"]), int(image.attrib["height"]), shapes)
        split = split_named_in(image.get("subset", ""))
        images.append(
            AnnotatedImage(image.attrib["name"], source=path, drawing=regions, split=split, dots=dots)
        )
    labels = [label for label in root.findall("meta//labels/label") if label.findtext("type") != "tag"]
    classes = [label.findtext("name", "") for label in labels]
    return Export("CVAT XML", classes, images, undrawn=undrawn) if images else None


def _shape(element: ElementTree.Element) -> Shape | None:
    """Return None for tags, points, cuboids and skeletons, which have no area."""

    def numbers(*keys: str) -> list[float]:
        return [float(element.attrib[key]) for key in keys]

    rotation = float(element.get("rotation", 0))
    match element.tag:
        case "polygon" | "polyline":
            coordinates = [float(value) for value in element.attrib["points"].replace(";", ",").split(",")]
            return Polygon(coordinates) if element.tag == "polygon" else Polyline(coordinates)
        case "mask":
            box = [int(number) for number in numbers("left", "top", "width", "height")]
            return BoxedRuns(element.attrib["rle"], *box)
        case "box":
            left, top, right, bottom = numbers("xtl", "ytl", "xbr", "ybr")
            upright = Polygon.box(left, top, right, bottom)
            return upright.rotated(rotation, x=(left + right) / 2, y=(top + bottom) / 2)
        case "ellipse":
            x, y, radius_x, radius_y = numbers("cx", "cy", "rx", "ry")
            return Polygon.ellipse(x, y, radius_x, radius_y).rotated(rotation, x=x, y=y)
    return None


def read_masks(labelmap: Path) -> Export:
    """Read the masks in `SegmentationClass`, beside a `labelmap.txt`."""
    table = read_class_table(labelmap)
    if not table.has_colours:
        raise ValueError("its lines are not all of the form name:R,G,B::")
    if UNPAINTED_LABEL not in table.names and 0 not in table.values:
        table.names.append(UNPAINTED_LABEL)
        table.values.append(0)
    legend: Legend = [
        (None if name == UNPAINTED_LABEL else name, colour_of(value))
        for name, value in zip(table.names, table.values, strict=True)
    ]

    folder = labelmap.parent / "SegmentationClass"
    masks = measure_masks(folder, find_images(folder))
    problems = Problems()
    decoder = infer_decoder(list(masks.values()), table, problems)
    problems.raise_errors()
    # CVAT declares every colour that it writes, so white is a forgotten class unless it is VOC's border.
    has_palettes = any(mask.palette for mask in masks.values())
    if decoder.table.get(IGNORE) == IGNORE and not has_palettes:
        del decoder.table[IGNORE]

    splits = _read_splits(labelmap.parent / "ImageSets/Segmentation")
    images = [
        AnnotatedImage(name, source=drawing.path, drawing=drawing, split=splits.get(name.rpartition(".")[0]))
        for name, drawing in mask_drawings(folder, masks, decoder, legend).items()
    ]
    lists = [path for path in labelmap.parent.glob("ImageSets/Segmentation/*") if split_named_in(path.stem)]
    return Export(MASK_FORMAT, [label for label, _ in legend if label], images, files=lists)


def _read_splits(folder: Path) -> dict[str, str]:
    splits: dict[str, str] = {}
    for listing in sorted(folder.glob("[!.]*")):
        if split := split_named_in(listing.stem):
            splits |= {line.replace("\\", "/"): split for line in read_lines(listing).values()}
    return splits


def write_pack(items: Iterable[PackItem], classes: Sequence[str], prefix: Path) -> list[str]:
    """Write a zip of images and one of pre-annotations, and return the steps to follow."""
    labels = tool_labels(classes, reserved=r":|^#")
    legend = [(UNPAINTED_LABEL, BLACK), *labels.values()]
    # CVAT refuses undeclared values, so ignored pixels are left unpainted.
    colours = np.zeros((256, 3), np.uint8)
    for index, (_, colour) in labels.items():
        colours[index] = colour

    images_zip, masks_zip = Path(f"{prefix}_images.zip"), Path(f"{prefix}_annotations.zip")
    annotated = []
    with (
        atomic_path(images_zip) as images_path,
        atomic_path(masks_zip) as masks_path,
        zipfile.ZipFile(images_path, "w") as images,
        zipfile.ZipFile(masks_path, "w") as masks,
    ):
        for item in items:
            images.writestr(item.file, item.content)
            if item.pre_annotation is not None:
                png = io.BytesIO()
                Image.fromarray(colours[item.pre_annotation]).save(png, "PNG")
                masks.writestr(f"SegmentationClass/{item.stem}.png", png.getvalue())
                annotated.append(item.stem)
        lines = [f"{name}:{red},{green},{blue}::\n" for name, (red, green, blue) in legend]
        masks.writestr("labelmap.txt", "# label:color_rgb:parts:actions\n" + "".join(lines))
        masks.writestr("ImageSets/Segmentation/default.txt", "".join(f"{stem}\n" for stem in annotated))

    steps = [f"In CVAT, create a task from {images_zip.name}, with the sorting method 'Predefined'."]
    if classes:
        raw_labels = [
            {"name": name, "color": hex_colour(colour), "type": "any", "attributes": []}
            for name, colour in legend
        ]
        write_json(Path(f"{prefix}_labels.json"), raw_labels)
        steps.append(f"Paste {prefix.name}_labels.json into its labels' Raw tab.")
    if annotated:
        steps.append(f"Upload annotations: {masks_zip.name}, as 'Segmentation mask 1.1'.")
        steps.append("While uploading, switch off 'Convert masks to polygons', which fills holes.")
    else:
        masks_zip.unlink()
    return [*steps, "Label the images, and export the task as 'Segmentation mask 1.1'."]
