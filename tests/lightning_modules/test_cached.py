"""The default CPU recipe: fixed views, crops of feature maps, soft labels and the guided head."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from hypothesis import given
from hypothesis import strategies as st

from semiseg.batch import Views, WholeBatch, WholeImage
from semiseg.datamodules.augment import rescaled_view
from semiseg.datamodules.module import SegmentationData
from semiseg.losses import soft_consistency_loss
from semiseg.networks import LightViT
from semiseg.networks.feature_cache import FeatureCache
from semiseg.networks.guided_vit import smooth_within_edges
from semiseg.noise import cutmix
from semiseg.pseudo_labels import soft_labels
from semiseg.training.cached_features import CachedFeatures, FeatureCrops
from tests import tiny


@given(st.integers(8, 90), st.integers(8, 90), st.sampled_from([1, 3]), st.floats(0.5, 2), st.booleans())
def test_rescaled_views_keep_image_and_mask_aligned_and_never_grow(height, width, bands, scale, flip):
    mask = (np.add.outer(np.arange(height) // 7, np.arange(width) // 5) % 2).astype(np.uint8)
    image = (50 + 200 * mask)[..., None].repeat(bands, 2)
    view, labels = rescaled_view(image, mask, np.random.default_rng(0), scale=scale, mirror=flip)
    assert view.shape == (*labels.shape, bands)
    assert labels.shape == pytest.approx((height * min(1, scale), width * min(1, scale)), abs=0.5)
    clear = np.abs(view[..., 0] - 150.0) > 80
    assert np.array_equal(labels[clear] == 1, view[..., 0][clear] > 150)


@pytest.mark.parametrize(("views", "expected"), [(0, 4), (3, 4), (12, 12)])
def test_the_encoder_sees_only_so_many_labelled_views_and_the_same_after_a_restart(scenes, views, expected):
    data = SegmentationData(root=str(scenes), batch_size=4)
    data.scan()

    def seen(steps):
        batches = data.training_batches(Views(whole=1024, labeled_views=views))
        return {x.image.numpy().tobytes() for step in steps for x in batches[step].labeled}

    assert len(seen(range(20))) == expected and seen(range(20)) == seen(range(50, 60))


def cropped(mask, rare=0.0, flip=True):
    """Forty crops of an image that shows its mask."""
    network = LightViT(encoder="test_vit", weights=False, frozen=True, cache_gb=0.1).build(2)
    labeled = WholeImage("key", 255 * mask[None, None].expand(1, 3, -1, -1), mask[None])
    torch.manual_seed(0)
    crops = FeatureCrops(CachedFeatures(rare_crops=rare), [network], mask.flatten().bincount().tolist())
    nothing = torch.empty(0)
    batch = WholeBatch([labeled] * 40, [], nothing, nothing, global_size=0, crop_size=32, flip=flip)
    images, masks, _ = crops(batch).labeled
    assert torch.equal(network.encode(images).image[:, 0] > 0, masks == 1)
    return masks


def test_rare_crops_find_the_rare_class():
    mask = torch.zeros(256, 256, dtype=torch.uint8)
    mask[32:48, 208:224] = 1
    found = [cropped(mask, rare).flatten(1).any(1).sum() for rare in (0, 1)]
    assert found[0] < 5 and found[1] > 12


@pytest.mark.parametrize("flip", [False, True])
def test_crops_are_mirrored_only_if_the_data_allows(flip):
    stripes = (torch.arange(64) % 16 < 4).byte().expand(64, 64)
    assert bool((cropped(stripes, flip=flip)[:, 0, 0] == 0).any()) == flip


@given(st.integers(0, 999), st.sampled_from([0, 0.5, 1]), st.sampled_from([0, 0.6]))
def test_soft_consistency_equals_a_naive_loop(seed, temperature, threshold):
    generator = torch.Generator().manual_seed(seed)
    logits, teacher_logits = 2 * torch.randn(2, 2, 3, 4, 5, generator=generator)
    total = 0.0
    for ours, theirs in zip(
        *(x.movedim(1, -1).reshape(-1, 3) for x in (logits, teacher_logits)), strict=True
    ):
        if theirs.softmax(0).max() >= threshold:
            target = (theirs / temperature).softmax(0) if temperature else theirs == theirs.max()
            total -= float((target * ours.log_softmax(0)).sum())
    targets = soft_labels(teacher_logits, temperature, threshold)
    loss = soft_consistency_loss(logits, targets, valid=torch.ones(2, 4, 5, dtype=torch.bool))
    assert float(loss) == pytest.approx(total / 40, abs=1e-5)


@pytest.mark.parametrize("dilation", [1, 2])
def test_smoothing_equals_a_naive_loop(dilation):
    values, guide = torch.randn(2, 1, 3, 4, 5, generator=torch.Generator().manual_seed(0))
    smooth = smooth_within_edges(values, guide, dilation)[0]
    for row, column in itertools.product(range(4), range(5)):
        steps = itertools.product((-dilation, 0, dilation), repeat=2)
        near = [(min(max(row + down, 0), 3), min(max(column + right, 0), 4)) for down, right in steps]
        weights = [(-(guide[0, :, row, column] - guide[0, :, y, x]).square().sum()).exp() for y, x in near]
        mean = sum(w * values[0, :, y, x] for w, (y, x) in zip(weights, near, strict=True)) / sum(weights)
        torch.testing.assert_close(smooth[:, row, column], mean)


def test_the_pool_joins_after_the_warm_up(tmp_path, scenes):
    tiny.fit(tmp_path / "run", "Cached", scenes, {"warmup": 0.5})
    assert [*tiny.history(tmp_path / "run")["loss/unlabeled"]] == [3, 4]


@pytest.mark.parametrize("command", [["fit"], ["rounds", "--rounds=1", "--budget=2"]], ids=["fit", "rounds"])
def test_a_run_from_before_a_setting_existed_goes_on_with_its_default(tmp_path, scenes, refused, command):
    added = {"labeled_dropout": None, "labeled_views": 0, "rare_crops": 0, "warmup": 0, "temperature": 0}
    options = [*command, *tiny.config(tmp_path / "run", "Cached", scenes, added)]
    tiny.run(*options, "--trainer.max_time={microseconds: 1}")
    for path in (tmp_path / "run").rglob("*.yaml"):
        settings = yaml.safe_load(path.read_text())
        for name in added if "model" in settings else ():
            del settings["model"]["init_args"][name]
        path.write_text(yaml.safe_dump(settings))
    assert "rare_crops: 0.0 -> 0.5" in refused(*options, "--model.rare_crops=0.5")
    tiny.run(*options)
    assert tiny.read(next((tmp_path / "run").rglob("metrics.json")))["finished"]


FROZEN = {"frozen": True, "cache_gb": 0.1}
ON_FEATURES = {
    "FixMatch": {"network": tiny.with_args(tiny.VIT, **FROZEN)},
    "FixMatchCCSSL": {"network": tiny.with_args(tiny.GUIDED, **FROZEN)},
    "UniMatchV2": {"network": tiny.with_args(tiny.NO_BATCHNORM, **FROZEN)},
    "RobustMutualLearning": {
        "cnn": tiny.with_args(tiny.CNN, **FROZEN),
        "transformer": tiny.with_args(tiny.VIT, **FROZEN),
        "contrast": {"cells": 16},
    },
}


@pytest.mark.parametrize("name", ON_FEATURES)
def test_any_method_trains_on_features_that_are_encoded_once(tmp_path, scenes, name, monkeypatch):
    encode, passes = FeatureCache._encode_one, []

    def counting(self, image, normalised, encoder):
        return encode(self, image, normalised, lambda each: passes.append(len(each)) or encoder(each))

    monkeypatch.setattr(FeatureCache, "_encode_one", counting)
    monkeypatch.setenv("SEMISEG_CACHE", str(tmp_path / "cache"))
    model = ON_FEATURES[name] | {"cached_features": {"steps_per_image": 4}, "threshold": 0}
    tiny.fit(tmp_path / "run", name, scenes, model, data={"scale_range": [1, 1]}, trainer={"max_steps": 12})
    networks = 2 if "cnn" in model else 1
    assert sum(passes) == networks * (4 + 12 // 4 + 5 + 3)  # labelled, pool, validation and test
    losses = {key: values for key, values in tiny.history(tmp_path / "run").items() if "loss/" in key}
    assert len(losses) >= 3 and all(values[12] > 0 for values in losses.values())


def test_two_encoders_of_different_strides_see_the_same_crop(tmp_path, scenes):
    model = ON_FEATURES["RobustMutualLearning"] | {"cached_features": {}}
    model["transformer"] = tiny.with_args(model["transformer"], encoder="vit_small_patch14_dinov2")
    method, batch = tiny.parts(tmp_path / "run", "RobustMutualLearning", scenes, model)
    labeled, pool = method.feature_crops(batch)
    for images in (labeled.image, pool.weak, cutmix(pool.strong[0], torch.tensor([[0, 0, 0.5, 1]] * 2))):
        for network in method.students.values():
            seen = network.encode(images).image * network.std + network.mean
            coarse = [F.adaptive_avg_pool2d(each.float(), 4) for each in (seen, images.pixels)]
            torch.testing.assert_close(*coarse, atol=4, rtol=0)
