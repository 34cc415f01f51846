"""timm backbones with their ImageNet weights, from the hub or from a folder."""

import difflib
from pathlib import Path
from typing import Any

import timm
from torch import nn

from retifuse.errors import RetifuseError
from retifuse.networks.specs import SMALL_VIT, StreamSpec


def create_backbone(spec: StreamSpec, size: int, weights: Path | None) -> nn.Module:
    """Weights that cannot be had are an error: a random start must be asked for."""
    config = _default_config(spec.backbone)
    options: dict[str, Any] = {"num_classes": 0}
    if config.fixed_input_size:
        options["img_size"] = size
    if not spec.pretrained:
        return timm.create_model(spec.backbone, pretrained=False, **options)
    if weights:
        file = _weights_file(weights, spec.backbone)
        options["pretrained_cfg_overlay"] = {"file": str(file), "custom_load": False}
    try:
        return timm.create_model(spec.backbone, pretrained=True, **options)
    except Exception as error:  # the hub client, the file system and timm each raise their own
        cause = " ".join(str(error).split())[:300]
        raise RetifuseError(
            f"The weights of {spec.backbone} could not be had from {weights or 'the hub'}: {cause}"
            f"\nDownload model.safetensors from huggingface.co/timm/{spec.backbone}, save it as "
            f"DIR/{spec.backbone}.safetensors, and pass --weights DIR."
        ) from error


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
