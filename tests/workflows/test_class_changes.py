"""Choosing another class keeps the settings that it takes too."""

import pytest

import semiseg
from semiseg.workflows.signature import parse


def model_settings(*words, **overrides):
    return parse(semiseg.fit, ["--config", "cpu/fixmatch", *map(str, words)], overrides)["model"]


def test_another_network_keeps_the_encoder_however_it_is_named(tmp_path):
    config = tmp_path / "guided.yaml"
    config.write_text("model: {init_args: {network: {class_path: GuidedViT}}}")
    expected = model_settings()
    expected["init_args"]["network"]["class_path"] = "semiseg.networks.GuidedViT"

    assert model_settings("--model.network", "GuidedViT") == expected
    assert model_settings("--model.init_args.network.class_path=semiseg.networks.GuidedViT") == expected
    assert model_settings("--model.network", "{class_path: GuidedViT}") == expected
    assert model_settings("--config", config) == expected
    assert model_settings(model={"network": "GuidedViT"}) == expected


@pytest.mark.parametrize("flag", ["--model", "--model.class_path"])
def test_another_method_keeps_the_network_and_the_rates(flag):
    changed = model_settings(flag, "UniMatchV2")
    assert changed["class_path"].endswith("UniMatchV2")
    assert changed["init_args"] == model_settings()["init_args"]


def test_a_setting_that_the_new_class_lacks_is_dropped():
    arguments = model_settings("--model", "Supervised")["init_args"]
    assert "threshold" not in arguments and arguments["lr"] == model_settings()["init_args"]["lr"]
