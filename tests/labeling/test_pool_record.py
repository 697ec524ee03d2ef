import json
import shutil

import pytest

from semiseg.errors import UserError
from semiseg.io.folders import find_images
from semiseg.runs.folder import RunFolder
from semiseg.runs.pool import Pool


def test_asking_again_undoes_nothing(project):
    project.ask("folder", {"b.png": None, "a.png": None, "c.png": None})
    pool = project.pool
    pool.mark_done(["a.png", "never asked.png"])
    pool.ask(project.root, ["a.png", "b.png"], round=3)
    pool.save()
    assert project.pool.with_status("pending") == ["b.png", "c.png"]
    assert project.pool.entries["b.png"].round == 0


@pytest.mark.parametrize(("text", "message"), [(json.dumps({"version": 99}), "Upgrade"), ("{", "damaged")])
def test_unreadable_record_is_refused(tmp_path, text, message):
    (tmp_path / "pool.json").write_text(text)
    with pytest.raises(UserError, match=message):
        Pool.load(RunFolder(tmp_path))


def test_labels_follow_content_not_names(project, ring):
    project.ask("label_studio", {"a.png": ring, "b.png": 2 * ring})
    project.take(project.submit_tasks())
    pool, root = project.pool, project.root
    before = pool.imported_masks()
    (root / "a.png").rename(root / "moved.png")
    (root / "b.png").rename(root / "a.png")
    project.image("b.png")
    pool.follow_renames(root, find_images(root))
    assert pool.imported_masks() == {"moved.png": before["a.png"], "a.png": before["b.png"]}


def test_label_returns_with_its_image(project, ring):
    project.ask("label_studio", {"a.png": ring})
    project.take(project.submit_tasks())
    pool = project.pool
    (project.root / "a.png").rename(project.folder / "away.png")
    pool.follow_renames(project.root, [])
    pool.save()
    assert not project.pool.entries
    shutil.copy(project.folder / "away.png", project.root / "back.png")
    pool = Pool.load(RunFolder(project.run.rename(project.folder / "moved run")))
    pool.follow_renames(project.root, ["back.png"])
    assert pool.imported_masks()["back.png"].is_file()


def test_pool_is_not_scanned_while_nothing_is_missing(project):
    project.ask("folder", {"a.png": None})
    paths = iter(["a.png"])
    project.pool.follow_renames(project.root, paths)
    assert list(paths) == ["a.png"]
