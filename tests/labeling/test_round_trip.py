import io
import json
import shutil
import zipfile
from xml.etree import ElementTree

import numpy as np
import pytest
import tifffile
from filelock import FileLock
from PIL import Image

from semiseg.errors import UserError
from semiseg.io.images import read_image
from semiseg.io.pictures import write_mask


def returned(project, format):
    """The pack as its tool would hand it back, untouched."""
    if format == "label_studio":
        return project.submit_tasks()
    return project.pack / "query_01_annotations.zip" if format == "cvat" else project.pack


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize("format", ["cvat", "label_studio", "folder"])
@pytest.mark.parametrize("classes", [("background", "a: <b> & $c", "#고양이"), ("cat", "Background", "dog")])
def test_rings_survive_awkward_images(project, ring, format, classes):
    project.image("phone é.JPG", orientation=6)
    tifffile.imwrite(project.root / "deep.tif", np.arange(600, dtype=np.uint16).reshape(20, 30))
    names = [
        "a/1.jpg",
        "b/1.jpg",
        "a/1.png",
        "1.jpg",
        "images/1.jpg",
        "phone é.JPG",
        "deep.tif",
        "v1.2 =x.png",
    ]
    masks = {name: np.roll(ring, i, axis=1) * (1 + i % 2) for i, name in enumerate(names)}
    project.ask(format, masks, classes)
    before = snapshot(project.root)
    imported = project.take(returned(project, format), accept_unchanged=True)
    assert {name: mask.tolist() for name, mask in imported.items()} == {
        n: m.tolist() for n, m in masks.items()
    }
    assert not project.pool.with_status("pending")
    assert snapshot(project.root) == before


def test_packed_images_are_upright_and_viewable(project):
    photo = project.image("photo.jpg", orientation=6)
    tifffile.imwrite(project.root / "deep.tif", np.arange(600, dtype=np.uint16).reshape(20, 30))
    project.ask("cvat", {"photo.jpg": None, "deep.tif": None}, classes=())
    with zipfile.ZipFile(project.pack / "query_01_images.zip") as archive:
        first, second = (np.array(Image.open(io.BytesIO(archive.read(name)))) for name in archive.namelist())
    assert (first == read_image(photo)).all()
    assert (second.dtype, second.min(), second.max()) == (np.uint8, 0, 255)


def test_cvat_archive_declares_every_colour(project, ring):
    project.ask("cvat", {"a.png": 255 * ring}, classes=("road", "sky"))
    with zipfile.ZipFile(project.pack / "query_01_annotations.zip") as archive:
        declared = [line.split(":")[1] for line in archive.read("labelmap.txt").decode().splitlines()[1:]]
        colours = Image.open(io.BytesIO(archive.read("SegmentationClass/a.png"))).getcolors()
    assert len(set(declared)) == 3
    assert {",".join(map(str, colour)) for _, colour in colours} == set(declared[:2])


def test_tasks_are_ranked_and_match_their_config(project, ring):
    project.ask("label_studio", {"z.png": ring, "a.png": 2 * ring})
    tasks = project.submit_tasks()
    assert [(t["data"]["name"], t["data"]["rank"], t["data"]["score"]) for t in tasks] == [
        ("z.png", 1, 1.0),
        ("a.png", 2, 0.5),
    ]
    config = ElementTree.parse(project.pack / "query_01_config.xml")
    (region,) = tasks[1]["predictions"][0]["result"]
    tool = config.find(f"BrushLabels[@name='{region['from_name']}'][@toName='{region['to_name']}']")
    assert tool.find(f"Label[@value='{region['value']['brushlabels'][0]}']") is not None


@pytest.mark.parametrize("format", ["cvat", "folder"])
def test_untouched_pre_annotations_are_not_labels(project, ring, format):
    project.ask(format, {"a.png": ring, "b.png": 0 * ring})
    with pytest.raises(UserError, match="accept_unchanged"):
        project.take(returned(project, format))
    assert project.pool.with_status("pending") == ["a.png", "b.png"]


def test_edited_masks_outlive_later_packs(project, ring):
    project.ask("folder", {"a.png": ring, "b.png": ring})
    write_mask(project.pack / "masks/a.png", 2 * ring)
    project.ask("folder", {"a.png": 0 * ring, "c.png": ring})
    archive = project.folder / shutil.make_archive(project.folder / "back", "zip", project.run, "to_label")
    (project.root / "a.png").rename(project.root / "renamed.png")
    imported = project.take(archive)
    assert list(imported) == ["renamed.png"] and (imported["renamed.png"] == 2 * ring).all()
    assert project.pool.with_status("pending") == ["b.png", "c.png"]


def test_partial_return_skips_and_corrections(project, ring):
    project.ask("label_studio", dict.fromkeys(["a.png", "b.png", "c.png"], ring))
    tasks = project.submit_tasks()
    tasks[1]["annotations"][0]["was_cancelled"] = True
    tasks[2]["annotations"] = []
    project.take(tasks)
    assert [entry.status for entry in project.pool.entries.values()] == ["done", "skipped", "pending"]
    first = project.pool.imported_masks()["a.png"]
    tasks[0]["annotations"][0]["result"][0]["value"]["brushlabels"] = ["DOG"]
    assert (project.take(tasks, skip_rest=True)["a.png"] == 2 * ring).all()
    assert first.is_file() and not project.pool.with_status("pending")


def test_every_problem_is_told_and_nothing_changes(project, ring):
    project.ask("label_studio", dict.fromkeys(["a.png", "b.png", "c.png", "x/d.png"], ring))
    tasks = project.submit_tasks()
    tasks[1]["annotations"][0]["result"][0]["value"]["brushlabels"] = ["bird"]
    tasks[2]["annotations"][0]["result"][0]["original_width"] = 31
    tasks[3]["data"]["image"] = "y/d.png"
    before = snapshot(project.run)
    with pytest.raises(UserError, match=r"(?s)c\.png.*y/d\.png.*'bird'"):
        project.take(tasks)
    assert snapshot(project.run) == before
    assert (project.take(tasks[:2], add_classes=True)["b.png"] == 3 * ring).all()


def test_unpainted_pixels_without_a_background_class(project, ring):
    half, speck = np.where(ring, 1, 255), np.zeros_like(ring)
    speck[0, 0] = 255
    project.ask("label_studio", {"a.png": half, "b.png": speck}, classes=("road", "sky"))
    much, little = ([task] for task in project.submit_tasks())
    assert (project.take(little)["b.png"] == speck).all()
    with pytest.raises(UserError, match="--unpainted"):
        project.take(much)
    assert (project.take(much, unpainted="ignore")["a.png"] == half).all()
    assert (project.take(much, unpainted="road")["a.png"] == ring).all()


def test_first_import_brings_the_classes(project):
    project.ask("label_studio", {"a.png": None}, classes=())
    project.image("not asked for.png")
    shapes = [{"label": "cat", "shape_type": "rectangle", "points": [[2, 3], [11, 7]]}]
    export = {"shapes": shapes, "imagePath": "not asked for.png", "imageHeight": 20, "imageWidth": 30}
    assert project.take(export)["not asked for.png"].sum() == 50
    assert project.pool.classes == ["background", "cat"]


def test_hand_made_masks(project, ring):
    project.ask("folder", {"a.jpg": None}, classes=())
    Image.fromarray(255 * ring).save(project.pack / "masks/a.png")
    with pytest.raises(UserError, match=r"classes\.txt"):
        project.take(project.pack)
    (project.pack / "classes.txt").write_text("background\ncrack\nrust")
    with pytest.raises(UserError, match="what 255 means"):
        project.take(project.pack)
    (project.pack / "classes.txt").write_text("background\r\n\r\ncrack\r\n", encoding="utf-8-sig")
    assert (project.take(project.pack)["a.jpg"] == ring).all()


def test_tasks_that_never_reached_the_tool_are_refused(project, ring):
    project.ask("label_studio", {"a.png": ring})
    tasks = json.loads((project.pack / "query_01_tasks.json").read_text())
    for export in (tasks, project.pack):
        with pytest.raises(UserError, match="no labels"):
            project.take(export)


def test_busy_run_is_left_alone(project, ring):
    project.ask("label_studio", {"a.png": ring})
    with FileLock(project.run / ".lock"), pytest.raises(UserError, match="Another job"):
        project.take(project.submit_tasks())
