"""timm backbones with their ImageNet weights, from the hub or from a folder."""

import difflib
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from retifuse.errors import RetifuseError
from retifuse.networks.layers import ChannelsLastGelu
from retifuse.networks.specs import SMALL_VIT, StreamSpec


def create_backbone(spec: StreamSpec, size: tuple[int, int], weights: Path | None) -> nn.Module:
    """Weights that cannot be had are an error: a random start must be asked for."""
    config = _default_config(spec.backbone)
    options: dict[str, Any] = {"num_classes": 0}
    if config.fixed_input_size:
        options["img_size"] = size
    if spec.drop_path:
        options["drop_path_rate"] = spec.drop_path
    if spec.backbone.startswith("convnext"):
        options["act_layer"] = ChannelsLastGelu
    if not spec.pretrained:
        return timm.create_model(spec.backbone, pretrained=False, **options)
    if not weights:
        return _pretrained(spec.backbone, "the hub", options)

    # timm lets keys go missing without a word, so see what an untrained twin still shares.
    file = _weights_file(weights, spec.backbone)
    with torch.random.fork_rng(devices=[]):
        untrained = timm.create_model(spec.backbone, pretrained=False, **options).state_dict()
    options["pretrained_cfg_overlay"] = {"file": str(file), "custom_load": False}
    backbone = _pretrained(spec.backbone, str(file), options)
    for name, tensor in backbone.named_parameters():
        if tensor.ndim > 1 and tensor.std() > 0 and torch.equal(tensor, untrained[name]):
            raise _unavailable(spec.backbone, str(file), f"it has no {name}")
    return backbone


def _pretrained(name: str, source: str, options: dict[str, Any]) -> nn.Module:
    try:
        return timm.create_model(name, pretrained=True, **options)
    except Exception as error:  # the hub client, the file system and timm each raise their own
        raise _unavailable(name, source, " ".join(str(error).split())[:300]) from error


def _unavailable(name: str, source: str, cause: str) -> RetifuseError:
    return RetifuseError(
        f"The weights of {name} could not be had from {source}: {cause}\n"
        f"Download model.safetensors from huggingface.co/timm/{name}, save it as "
        f"DIR/{name}.safetensors, and pass --weights DIR. Or go on from a starter, which needs "
        "no download: --from oct, or --from fundus."
    )


def _default_config(name: str) -> Any:
    try:
        config = timm.models.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:  # a known architecture with an unknown tag
        config = None
    if config is None:
        known = [SMALL_VIT, *timm.list_models(), *timm.list_pretrained()]
        close = ", ".join(difflib.get_close_matches(name, known)) or "see timm.list_pretrained()"
        raise RetifuseError(f"timm has no backbone {name!r}. Closest names: {close}.")
    return config


def _weights_file(folder: Path, name: str) -> Path:
    choices = [folder / f"{name}.safetensors"]
    choices += [parent / name / "model.safetensors" for parent in (folder, folder / "timm")]
    for path in choices:
        if path.is_file():
            return path
    raise RetifuseError(
        f"{folder} has no weights for {name}. Download model.safetensors from "
        f"huggingface.co/timm/{name} and save it as {choices[0]} or {choices[1]}."
    )
