"""timm backbones with pretrained weights, from the hub or from the user's files."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import timm
from torch import nn

from retifuse.errors import RetifuseError, cause_of
from retifuse.networks.layers import ChannelsLastGelu
from retifuse.networks.pretrained import load_pretrained
from retifuse.networks.specs import SMALL_VIT, StreamSpec

# A folder in place of the hub, or the user's own file for each of some backbones.
Weights = Path | Mapping[str, Path] | None


def create_backbone(spec: StreamSpec, size: tuple[int, int], weights: Weights) -> nn.Module:
    """Missing pretrained weights are an error. A random start must be asked for."""
    config = _default_config(spec.backbone)
    options: dict[str, Any] = {"num_classes": 0}
    if config.fixed_input_size:
        options["img_size"] = size
    if spec.drop_path:
        options["drop_path_rate"] = spec.drop_path
    if spec.backbone.startswith("convnext"):
        options["act_layer"] = ChannelsLastGelu
    name, is_folder = spec.backbone, isinstance(weights, Path)
    if not spec.pretrained:
        return timm.create_model(name, pretrained=False, **options)
    file = _weights_file(weights, name) if isinstance(weights, Path) else (weights or {}).get(name)
    if not file:
        return _from_the_hub(name, options)
    if not is_folder:  # timm's licence is that of its own weights
        options["pretrained_cfg_overlay"] = {"license": None}
    backbone = timm.create_model(name, pretrained=False, **options)
    load_pretrained(backbone, name, file)
    return backbone


def _from_the_hub(name: str, options: dict[str, Any]) -> nn.Module:
    try:
        return timm.create_model(name, pretrained=True, **options)
    except Exception as error:  # the hub client, the file system and timm each raise their own
        raise RetifuseError(
            f"The weights of {name} could not be downloaded from the hub: {cause_of(error)}\n"
            f"Download model.safetensors from huggingface.co/timm/{name}, save it as "
            f"DIR/{name}.safetensors, and pass --weights DIR. Or go on from a starter, which "
            "needs no download: --from oct, or --from fundus."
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
