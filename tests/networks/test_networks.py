import typing

import pytest
import timm
import torch

from semiseg.errors import UserError
from semiseg.inference.tiling import Inference, Segmenter
from semiseg.io.cache import DiskCache
from semiseg.io.tensors import load_tensors, save_tensors
from semiseg.networks import DPT, SETR, DeepLabV2, GuidedViT, LightCNN, LightViT, Output, Smp
from semiseg.networks.smp import Decoder
from semiseg.networks.vit import DINOV2_SMALL
from semiseg.training.ema import frozen_copy, update_ema

SWIN = "swin_tiny_patch4_window7_224"
NETWORKS = {
    **{kind.__name__: (kind, {"encoder": "test_vit"}) for kind in (DPT, GuidedViT, LightViT, SETR)},
    "LightCNN": (LightCNN, {"encoder": "test_convnext"}),
    "DeepLabV2": (DeepLabV2, {"encoder": "test_resnet"}),
    "transformer pyramid": (Smp, {"encoder": "test_convnext", "decoder": "segformer"}),
    **{name: (Smp, {"encoder": "test_resnet", "decoder": name}) for name in typing.get_args(Decoder)},
}


def images(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


@pytest.mark.parametrize("name", NETWORKS)
def test_every_network_takes_any_size_and_trains_all_its_parameters(name):
    kind, settings = NETWORKS[name]
    network = kind(**settings, weights=False).build(3, bands=4)
    for shape in ((2, 4, 67, 101), (1, 4, 9, 5)):
        features, logits = network(images(*shape))
        assert features.shape == (shape[0], network.width, *logits.shape[2:]) and logits.shape[1] == 3
    logits.sum().backward()
    assert [
        key for key, weight in network.named_parameters() if weight.requires_grad and weight.grad is None
    ] == []
    assert kind(**network.as_settings()["init_args"]).as_settings() == network.as_settings()


@pytest.mark.parametrize(
    ("kind", "encoder"),
    [
        (DPT, "eva02_tiny_patch14_224"),
        (GuidedViT, DINOV2_SMALL),
        (DeepLabV2, "resnet18"),
        *[
            (kind, encoder)
            for kind in (Smp, LightCNN)
            for encoder in ("resnet18", "convnext_atto", "mobilenetv3_small_050", "pvt_v2_b0", SWIN)
        ],
    ],
)
def test_every_encoder_of_the_manual_loads_its_weights_and_steps(tmp_path, kind, encoder):
    torch.save(timm.create_model(encoder).state_dict(), tmp_path / "weights.pt")
    network = kind(encoder=encoder, weights=str(tmp_path / "weights.pt")).build(3)
    before = frozen_copy(network)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
    network(images(2, 3, 70, 100)).logits.square().mean().backward()
    optimizer.step()
    assert [key for key, weight in network.named_parameters() if weight.grad is None] == []
    assert not torch.equal(next(network.backbone.parameters()), next(before.backbone.parameters()))


def test_deterministic_training_resizes_the_position_embedding_as_timm_does():
    network, batch = LightViT(encoder="test_vit", weights=False).build(2), images(1, 3, 64, 112)

    def output_and_gradient():
        maps = network.encode(batch).maps[-1]
        return maps, torch.autograd.grad(maps[:, 0].sum(), network.backbone.pos_embed)

    usual = output_and_gradient()
    torch.use_deterministic_algorithms(True)
    try:
        torch.testing.assert_close(output_and_gradient(), usual, atol=1e-4, rtol=1e-3)
    finally:
        torch.use_deterministic_algorithms(False)


def test_cached_features_of_one_precision_are_not_served_for_another():
    network = LightViT(encoder="test_vit", weights=False, frozen=True, cache_gb=0.1).build(3)
    batch, maps = images(1, 3, 64, 64), []
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            maps.append(network.encode_cached(batch).maps[-1])
    assert not torch.equal(*maps)


def test_frozen_blocks_take_no_gradient_and_all_later_layers_do():
    network = DPT("test_vit", weights=False, frozen_blocks=4).build(3)
    network(images(2, 3, 64, 64)).logits.sum().backward()
    trained = {name for name, weight in network.named_parameters() if weight.grad is not None}
    assert trained == {name for name, weight in network.named_parameters() if weight.requires_grad}
    parts = {name.split(".")[2] for name in trained if name.startswith("backbone.")}
    assert parts == {"4", "5", "weight", "bias"}  # The last two blocks, and the norm.
    with pytest.raises(UserError, match="has 6 blocks"):
        DPT("test_vit", weights=False, frozen_blocks=6).build(3)


def test_dpt_has_the_published_size():
    network = DPT(DINOV2_SMALL, weights=False).build(21)
    never_run = sum(weight.numel() for weight in network.head.lateral[0].parameters())
    assert round((sum(weight.numel() for weight in network.parameters()) + never_run) / 1e6, 1) == 24.8


@pytest.mark.parametrize(
    ("kind", "encoder"), [(DPT, "test_vit"), (Smp, "test_resnet"), (DeepLabV2, "test_resnet")]
)
def test_weights_load_from_a_file(tmp_path, kind, encoder):
    state = {key: torch.full_like(value, 3) for key, value in timm.create_model(encoder).state_dict().items()}
    torch.save(state, tmp_path / "my weights.pt")
    network = kind(encoder=encoder, weights=str(tmp_path / "my weights.pt")).build(2)
    assert all((weight == 3).all() for weight in network.backbone.parameters())


@pytest.mark.parametrize(("kind", "encoder"), [(DPT, "test_vit"), (Smp, "test_resnet")])
def test_a_failed_download_is_an_error(monkeypatch, kind, encoder):
    def fail(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr("timm.models._hub.hf_hub_download", fail)
    with pytest.raises(UserError, match=r"(?s)no route.*local copy"):
        kind(encoder=encoder).build(2)


def test_teacher_averages_parameters_and_buffers_and_shares_a_frozen_encoder():
    student = LightViT(encoder="test_vit", weights=False, frozen=True).build(2)
    teacher = frozen_copy(student)
    before = {key: value.clone() for key, value in teacher.state_dict().items()}
    student(images(2, 3, 64, 64))
    student.classifier.weight.data += 1
    update_ema(teacher, student, 0.9)
    assert teacher.backbone is student.backbone and not student.backbone.training
    for key, value in student.state_dict().items():
        if value.is_floating_point():
            torch.testing.assert_close(teacher.state_dict()[key], 0.9 * before[key] + 0.1 * value)


def test_cached_features_give_the_plain_loss_and_gradients_and_are_never_stale(monkeypatch):
    def cached_network():
        return LightViT(encoder="test_vit", weights=False, frozen=True, cache_gb=0.1).build(3)

    network, batch = cached_network(), images(2, 3, 70, 90)
    network.encode_cached(batch)
    plain = network(batch).logits
    with monkeypatch.context() as patch:
        patch.setattr(network, "feature_maps", None)
        cached = network.decode_cached(network.encode_cached(batch)).logits
    torch.testing.assert_close(cached, plain, atol=5e-3, rtol=0)
    gradients = [
        torch.autograd.grad(x.logsumexp(1).mean(), [*network.head.parameters()]) for x in (cached, plain)
    ]
    torch.testing.assert_close(*gradients, atol=5e-3, rtol=0)
    for other, pixels in ((cached_network(), batch), (network, 255 - batch)):
        fresh, stored = other.encode(pixels).maps[-1], other.encode_cached(pixels).maps[-1]
        torch.testing.assert_close(stored.float(), fresh, atol=5e-3, rtol=0)


def test_the_cache_is_bounded_and_survives_a_damaged_entry():
    cache = DiskCache("bounded", 2**-10)
    for index in range(60):
        save_tensors(cache, str(index), {"x": torch.zeros(10_000)})
        assert sum(path.stat().st_size for path in cache.folder.iterdir()) <= 2**20
    assert load_tensors(cache, "0") is None and load_tensors(cache, "59") is not None
    (cache.folder / "59.pt").write_bytes(b"cut short")
    assert load_tensors(cache, "59") is None


def by_colour(batch):
    return Output(batch, batch.float() / 50)


@pytest.mark.parametrize(
    "rule", [Inference(tile=50), Inference(window=40), Inference(window=32, stride=1, tile=64)]
)
def test_tiles_and_windows_put_every_pixel_in_its_place(rule):
    batch = 100 * torch.rand(2, 3, 171, 233).argsort(1).byte()
    labels, confidence = Segmenter([by_colour], rule)(batch, (171, 233), confidence=True)
    assert torch.equal(labels, batch.argmax(1).byte())
    assert torch.equal(confidence, (255 * (batch / 50).softmax(1).amax(1)).round().byte())


def test_windows_stand_where_unimatch_v2_puts_them():
    corners = []

    def watch(batch):
        corners.append(batch[0, :, 0, 0].tolist())
        return by_colour(batch)

    grid = torch.stack(torch.meshgrid(torch.arange(1024), torch.arange(2048), indexing="ij"))
    Segmenter([watch], Inference(window=798))(grid[None], (8, 8))
    assert corners == [[top, left] for top in (0, 226) for left in (0, 532, 1064, 1250)]
