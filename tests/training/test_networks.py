import argparse
import fractions
import hashlib

import pytest
import timm
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

import retifuse
from retifuse import RetifuseError
from retifuse.networks.specs import StreamSpec
from retifuse.networks.streams import Stream
from retifuse.presets import DR_STAGES, OCT_CLASSES
from retifuse.training.loop import learning_rate
from retifuse.training.recipe import load_recipe
from retifuse.training.stages import build_network

AT_RANDOM = {"streams.0.pretrained": False, "streams.1.pretrained": False}


def test_conv_vit_has_the_papers_size():
    network = build_network(load_recipe("conv-vit", AT_RANDOM), [OCT_CLASSES])
    assert [stream.width for stream in network.streams] == [2048, 3 * 3 * 2048, 1024]
    assert sum(p.numel() for p in network.parameters()) == pytest.approx(92_919_716, rel=0.01)


def test_fundus_concat_feeds_2560_features_to_its_mlp():
    network = build_network(load_recipe("fundus-concat", AT_RANDOM), [DR_STAGES])
    assert network.trunk[0].weight.shape == (1024, 2560)
    # Each stream normalises as its own weights expect.
    assert [float(s.mean[0, 0]) for s in network.streams] == pytest.approx([0.485 * 255, 127.5])


@pytest.mark.parametrize(("backbone", "width"), [("test_vit", 64), ("test_efficientnet", 256)])
def test_any_timm_backbone_is_a_stream_at_any_size(backbone, width):
    stream = Stream(StreamSpec(backbone=backbone, pretrained=False, size=64), (96, 96), None)
    assert stream(torch.zeros(2, 96, 96, 1, dtype=torch.uint8)).shape == (2, width)


@pytest.mark.parametrize("name", ["test_resnet.safetensors", "test_resnet/model.safetensors"])
def test_weights_come_from_the_folder_that_the_user_names(tmp_path, name):
    original = timm.create_model("test_resnet").state_dict()
    (tmp_path / name).parent.mkdir(exist_ok=True)
    save_file(original, tmp_path / name)
    loaded = Stream(StreamSpec(backbone="test_resnet"), (64, 64), tmp_path).backbone.state_dict()
    assert all(torch.equal(tensor, original[key]) for key, tensor in loaded.items())


def test_weights_that_cannot_be_had_are_an_error(tmp_path, monkeypatch):
    spec = StreamSpec(backbone="test_resnet")
    with pytest.raises(RetifuseError, match="has no weights for test_resnet"):
        Stream(spec, (64, 64), tmp_path)
    save_file({"other": torch.zeros(1)}, tmp_path / "test_resnet.safetensors")
    with pytest.raises(RetifuseError, match=r"does not fit .* it has no conv1"):
        Stream(spec, (64, 64), tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(RetifuseError, match=r"(?s)from the hub.*--weights DIR"):
        Stream(spec, (64, 64), None)


def mae_checkpoint(path, name="test_vit", **more):
    """As RETFound's: the encoder at 224 pixels, a decoder, the optimiser and the command line."""
    encoder = timm.create_model(name, num_classes=0, img_size=224).state_dict()
    decoder = ["mask_token", "decoder_pos_embed", "decoder_embed.weight", "decoder_embed.bias"]
    tensors = encoder | {key: torch.ones(1, 1, 8) for key in decoder}
    notes = {"optimizer": {"state": {}}, "epoch": 800, "args": argparse.Namespace(mask_ratio=0.75)}
    torch.save({"model": tensors, **notes, **more}, path)
    return encoder


def test_an_mae_checkpoint_starts_a_run_at_another_size(oct_data, tiny_recipe, shell, tmp_path):
    encoder, run = mae_checkpoint(file := tmp_path / "retina.pth"), tmp_path / "run"
    command = ["train", oct_data, "-o", run, "--recipe", tiny_recipe, "--backbone", "test_vit"]
    command += ["--weights", file, "--epochs", 1, "--set", "training.tuning=frozen"]
    result = shell(*command)
    assert "not used: mask_token, decoder_pos_embed, decoder_embed.* (2)." in result.err
    stored = load_file(run / "model" / "weights.safetensors")
    positions, original = stored.pop("streams.0.backbone.pos_embed"), encoder.pop("pos_embed")
    assert (positions.shape[1], original.shape[1]) == (1 + 2 * 2, 1 + 14 * 14)
    assert torch.equal(positions[:, 0], original[:, 0])
    assert all(torch.equal(one, stored[f"streams.0.backbone.{k}"]) for k, one in encoder.items())
    assert stored["streams.0.mean"].flatten().tolist() == pytest.approx([123.675, 116.28, 103.53])
    origin = retifuse.info(run).provenance
    record = f"retina.pth, SHA-256 {hashlib.sha256(file.read_bytes()).hexdigest()}"
    assert (origin.backbone_files, origin.backbone_licences) == ({"test_vit": record}, {})
    assert record in (run / "report.html").read_text(encoding="utf-8")
    mae_checkpoint(file)
    assert "holds another run" in shell(*command).err


@pytest.mark.parametrize("prefix", ["", "module.", "module.backbone."])
def test_a_wrapped_checkpoint_is_unwrapped(tmp_path, caplog, prefix):
    original = timm.create_model("test_resnet").state_dict()
    torch.save({"state_dict": {prefix + k: v for k, v in original.items()}}, tmp_path / "own.pth")
    spec, weights = StreamSpec(backbone="test_resnet"), {"test_resnet": tmp_path / "own.pth"}
    loaded = Stream(spec, (64, 64), weights).backbone.state_dict()
    assert all(torch.equal(tensor, original[key]) for key, tensor in loaded.items())
    assert "not used: fc.* (2)." in caplog.text


def test_a_checkpoint_with_objects_or_of_another_architecture_is_refused(tmp_path):
    spec, weights = StreamSpec(backbone="test_vit"), {"test_vit": tmp_path / "own.pth"}
    mae_checkpoint(tmp_path / "own.pth", share=fractions.Fraction(3, 4))
    with pytest.raises(RetifuseError, match="holds Python objects"):
        Stream(spec, (64, 64), weights)
    mae_checkpoint(tmp_path / "own.pth", "test_vit3")
    with pytest.raises(RetifuseError, match=r"does not fit the backbone test_vit.*--backbone"):
        Stream(spec, (64, 64), weights)


def test_weights_come_from_the_hub():
    name = "mobilenetv4_conv_small.e2400_r224_in1k"
    try:  # without retifuse, so that a fault in its own download fails the test
        published = load_file(hf_hub_download(f"timm/{name}", "model.safetensors"))
    except OSError:
        pytest.skip("needs the model hub")
    loaded = Stream(StreamSpec(backbone=name), (64, 64), None).backbone.state_dict()
    assert all(torch.equal(tensor, published[key]) for key, tensor in loaded.items())


def test_a_misspelt_backbone_gets_suggestions():
    with pytest.raises(RetifuseError, match=r"Closest names: .*resnet50"):
        Stream(StreamSpec(backbone="resnt50"), (64, 64), None)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"training.epoch": 3}, "training.epoch: There is no such setting"),
        ({"training.batch_size": 1}, r"batch_size: .*2 \(given: 1\)"),
        ({"split.train": 0.5}, "add up to 1"),
        ({"fusion.method": "mean"}, "'concat' or 'sum'"),
        ({"streams.7.pool": "average"}, "no place for"),
    ],
)
def test_a_wrong_setting_names_its_key_and_rule(overrides, message):
    with pytest.raises(RetifuseError, match=message):
        load_recipe("conv-vit", overrides)


def test_the_fundus_rate_falls_tenfold_after_each_rise_of_the_loss():
    settings, losses = load_recipe("fundus-concat").training, [0.9, 0.5, 0.6, 0.4, 0.45]
    rates = [learning_rate(settings, 0, losses[:epoch]) for epoch in range(6)]
    assert rates == pytest.approx([1e-3, 1e-3, 1e-3, 1e-4, 1e-4, 1e-5])
