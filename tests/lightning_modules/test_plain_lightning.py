"""The methods with a user's own Trainer and loaders."""

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

import semiseg
from semiseg.callbacks import Acquisition
from semiseg.datamodules import SegmentationData
from semiseg.io.images import read_image, read_stored
from semiseg.lightning_modules import FixMatch, Method, RobustMutualLearning
from semiseg.networks import LightViT
from semiseg.workflows.training_settings import MODEL
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|in eval mode|LeafSpec|training batches)")
SPEC = semiseg.DataSpec(classes=["sky", "field", "pond", "tree", "house"])


@pytest.fixture(scope="module")
def tensors(scenes):
    """The validation images as torchvision would give them, and their masks."""
    names = sorted(path.name for path in (scenes / "images/val").iterdir())
    images = [torch.tensor(read_image(scenes / "images/val" / name)) for name in names]
    masks = [torch.tensor(read_stored(scenes / "masks/val" / name)[0][..., 0]) for name in names]
    return torch.stack(images).permute(0, 3, 1, 2) / 255, torch.stack(masks).long()


def trainer_in(folder, **settings):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    return pl.Trainer(default_root_dir=folder, log_every_n_steps=1, **quiet | settings)


def make(name):
    return MODEL.instantiate(
        {"class_path": f"semiseg.lightning_modules.{name}", "init_args": tiny.METHODS[name]}
    )


def fixmatch(**settings):
    return FixMatch(network=LightViT(encoder="test_vit", weights=False, width=8), **settings)


@pytest.mark.parametrize("name", [name for name in tiny.METHODS if name != "Cached"])
def test_a_method_trains_on_the_users_loaders_and_reloads(tmp_path, tensors, name):
    images, masks = tensors
    labeled, unlabeled = (DataLoader(TensorDataset(*each), batch_size=2) for each in (tensors, [images]))
    method = make(name).build(SPEC)
    best = pl.callbacks.ModelCheckpoint(monitor="val/miou", mode="max")
    trainer = trainer_in(tmp_path, max_epochs=2, callbacks=[best])
    trainer.fit(method, {"labeled": labeled, "unlabeled": unlabeled}, labeled)
    assert trainer.global_step == 6
    assert any("unlabeled" in key for key in method.statistics.latest) == (name != "Supervised")

    loaded = Method.load_from_checkpoint(best.best_model_path)
    assert type(loaded) is type(method)
    [scores] = trainer.validate(loaded, labeled, verbose=False)
    assert scores["val/miou"] == pytest.approx(float(best.best_model_score))
    predicted = torch.cat(trainer.predict(loaded, unlabeled))
    assert predicted.shape == masks.shape and loaded(images).shape == (5, 5, 96, 128)
    assert (loaded(images).argmax(1) == predicted).float().mean() > 0.999
    alone = semiseg.Model(best.best_model_path, device="cpu")(images)
    assert (torch.tensor(alone) == predicted).float().mean() > 0.9  # It may compute in bfloat16.


def test_it_learns_from_dictionaries_of_bytes(tmp_path, tensors):
    items = [
        {"image": (255 * image).byte(), "mask": mask[None]} for image, mask in zip(*tensors, strict=True)
    ]
    loader = DataLoader(items, batch_size=5)
    torch.manual_seed(0)
    method, trainer = fixmatch(lr=1e-2, ema_decay=0.5).build(SPEC), trainer_in(tmp_path, max_steps=40)
    [before] = trainer.test(method, loader, verbose=False)
    trainer.fit(method, loader)
    [after] = trainer.test(method, loader, verbose=False)
    assert after["test/miou"] > before["test/miou"] + 0.2


@pytest.mark.parametrize("length", [{"max_steps": 4}, {"max_epochs": 2}])
@pytest.mark.parametrize("name", ["FixMatch", "Cached"])
def test_our_data_and_callback_with_the_users_trainer(tmp_path, scenes, name, length):
    method, data = make(name), SegmentationData(root=str(scenes), batch_size=2, crop_size=64)
    trainer = trainer_in(tmp_path, callbacks=[Acquisition(budget=3)], **length)
    trainer.fit(method, datamodule=data)
    assert trainer.global_step == 4 and len(tiny.read(tmp_path / "query.json")["images"]) == 3
    assert len(trainer.predict(method, datamodule=data)) == 12


def test_a_runs_checkpoint_loads_with_its_settings_and_scores_the_same(tmp_path, scenes, trained):
    path = trained / "checkpoints/best.ckpt"
    method = RobustMutualLearning.load_from_checkpoint(path, threshold=0.5)
    assert (method.ema_decay, method.warmup_share, method.threshold) == (0.7, 0.8, 0.5)
    assert tiny.same_weights(method.state_dict(), tiny.weights(trained, "best"))
    [scores] = trainer_in(tmp_path).test(method, SegmentationData(root=str(scenes)), verbose=False)
    assert scores["test/miou"] == pytest.approx(tiny.read(trained / "metrics.json")["test/miou"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda images, masks: (images, masks + 5), "classes are 0 to 4"),
        (lambda images, masks: (images, masks[:, :9]), "shape"),
        (lambda images, masks: (images - 0.5, masks), "normalises them itself"),
        (lambda images, masks: (images,), "no masks"),
    ],
)
def test_a_bad_batch_is_explained(tmp_path, tensors, change, message):
    loader = DataLoader(TensorDataset(*change(*tensors)), batch_size=2)
    with pytest.raises(semiseg.UserError, match=message):
        trainer_in(tmp_path, max_steps=1).fit(fixmatch().build(SPEC), loader)


def test_a_method_that_does_not_know_its_classes_says_so(tmp_path, tensors):
    with pytest.raises(semiseg.UserError, match="DataSpec"):
        trainer_in(tmp_path, max_steps=1).fit(fixmatch(), DataLoader(TensorDataset(*tensors)))


def test_cached_features_need_our_data(tmp_path, tensors):
    with pytest.raises(semiseg.UserError, match="SegmentationData"):
        trainer_in(tmp_path, max_steps=1).fit(make("Cached").build(SPEC), DataLoader(TensorDataset(*tensors)))
