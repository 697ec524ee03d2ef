import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from semiseg.batch import Views
from semiseg.datamodules.augment import weak_view
from semiseg.datamodules.batches import share_of_batch
from semiseg.datamodules.module import SegmentationData
from semiseg.datasets.resolution import working_scale
from semiseg.training.strong_views import Photometric, cutmix_box


def scanned(root):
    data = SegmentationData(root=str(root), batch_size=4, crop_size=48)
    data.scan()
    return data


@given(st.integers(8, 90), st.integers(8, 90), st.sampled_from([1, 3, 13]), st.integers(0, 999))
def test_weak_views_keep_image_and_mask_aligned_and_ignore_padding(height, width, bands, seed):
    rng = np.random.default_rng(seed)
    mask = (np.add.outer(np.arange(height) // 7, np.arange(width) // 5) % 2).astype(np.uint8)
    image = (50 + 200 * mask)[..., None].repeat(bands, 2)
    view, labels = weak_view(image, mask, rng, crop_size=32, scale_range=(0.5, 2), flip=True)
    assert view.shape == (32, 32, bands) and np.array_equal(labels == 255, view[..., 0] == 0)
    clear = np.abs(view[..., 0] - 150.0) > 80
    assert np.array_equal(labels[clear] == 1, view[..., 0][clear] > 150)


@given(st.integers(0, 999))
def test_cutmix_boxes_lie_inside_and_have_the_published_area(seed):
    top, left, bottom, right = cutmix_box(1, np.random.default_rng(seed))
    assert (
        min(top, left) >= 0 and max(bottom, right) <= 1 and 0.0199 < (bottom - top) * (right - left) < 0.4001
    )


@pytest.mark.parametrize(("kind", "bands"), [("jitter", 3), ("randaugment", 3), ("jitter", 13)])
def test_photometric_noise_follows_the_generator(kind, bands):
    image = np.random.default_rng(0).integers(0, 256, (16, 16, bands), dtype=np.uint8)
    first, again = (
        [Photometric(kind, bands)(image, np.random.default_rng(n)).tobytes() for n in range(12)] for _ in "ab"
    )
    assert first == again and len(set(first)) > 8


@given(st.integers(1, 6), st.integers(1, 4))
def test_shares_are_disjoint_and_keep_cutmix_partners(parts, pairs):
    size = 2 * pairs * parts
    shares = [share_of_batch(size, parts, part) for part in range(parts)]
    assert sorted(place for share in shares for place in share) == [*range(size)]
    assert all(share[::-1] == [size - 1 - place for place in share] for share in shares)


def test_a_step_is_the_same_however_it_is_split(scenes):
    data, views = scanned(scenes), Views(strong=2)
    whole = data.training_batches(views)[5]
    for rank in (0, 1):
        for part in (
            data.training_batches(views, rank=rank, ranks=2)[5],
            data.training_batches(views, accumulation=2)[10 + rank],
        ):
            places = part.unlabeled.position
            assert torch.equal(part.labeled.image, whole.labeled.image[places])
            assert torch.equal(part.unlabeled.strong, whole.unlabeled.strong[:, places])
    assert not torch.equal(*whole.unlabeled.strong)
    assert not torch.equal(whole.labeled.image, data.training_batches(views)[6].labeled.image)


def test_a_large_pool_is_cut_to_a_seeded_subset(scenes):
    batches = scanned(scenes).training_batches(Views(whole=1024, pool_size=3))
    assert len({x.image.numpy().tobytes() for step in range(6) for x in batches[step].unlabeled}) == 3


def test_an_unreadable_pool_image_is_named_and_skipped(tmp_path, scenes, caplog):
    root = shutil.copytree(scenes, tmp_path / "data")
    (root / "images/train/train_0009.png").write_bytes(b"junk")
    batches = scanned(root).training_batches(Views())
    assert all(len(batches[step].unlabeled.weak) == 4 for step in range(6))
    assert caplog.text.count("Skipping the unlabelled image images/train/train_0009.png") == 1


def test_working_scale():
    assert (
        working_scale([(3000, 4000)], None, widths={}, min_width=3)[0]
        == working_scale([(360, 480)], 416, widths={}, min_width=3)[0]
        == 1
    )
    assert (
        working_scale([(3000, 4000)], 416, widths={}, min_width=3)[0] == 1 / 8
        and working_scale([(50, 50)], 416, widths={}, min_width=3)[0] == 2
    )


def test_large_whole_images_come_as_tiles_of_a_fixed_grid(scenes):
    batches = scanned(scenes).training_batches(Views(whole=64))
    tiles = [labeled for step in range(40) for labeled in batches[step].labeled]
    assert {(x.image.shape[-2:], x.mask.shape[-2:]) for x in tiles} == {((48, 64), (48, 64))}
    assert len({x.image.numpy().tobytes() for x in tiles}) == 4 * 4
