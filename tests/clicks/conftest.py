import shutil

import pytest


@pytest.fixture
def bare(tmp_path, scenes):
    """A folder of 24 images with no label."""
    root = tmp_path / "my photos"
    root.mkdir()
    for path in scenes.glob("images/*/*.png"):
        shutil.copy(path, root)
    return root
