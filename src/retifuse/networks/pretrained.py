"""Loading a backbone's weights from the user's own file. No code in the file is ever run."""

import argparse
import sys
import zipfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from retifuse.errors import RetifuseError, cause_of
from retifuse.files import file_digest
from retifuse.progress import log

_CONTAINERS = ("teacher", "model", "state_dict", "model_state_dict")  # of training checkpoints


def load_pretrained(backbone: Any, name: str, path: Path) -> None:
    """The file must hold every tensor of the backbone. Those that are left over are logged."""
    own = backbone.state_dict()
    stored = _without_prefix(_read(path), own)
    tensors = _converted(stored, backbone, name, path)
    if "fc_norm.weight" in tensors:  # a fine-tuned MAE has this in place of its last norm
        tensors = {key: value for key, value in own.items() if key.startswith("norm.")} | tensors
    faults = [
        f"its {key} is {tuple(tensors[key].shape)}, not {tuple(value.shape)}"
        if key in tensors
        else f"it has no {key}"
        for key, value in own.items()
        if value.is_floating_point() and (key not in tensors or tensors[key].shape != value.shape)
    ]
    if faults:
        raise _misfit(path, name, "; ".join(faults[:3]) + f" ({len(faults)} tensors in all)")
    used = {key: value for key, value in tensors.items() if key in own}
    backbone.load_state_dict(own | used)
    renamed = {value.data_ptr() for value in used.values()}
    unused = [
        key for key, one in stored.items() if key not in own and one.data_ptr() not in renamed
    ]
    log.info("%s: %d tensors were loaded from %s", name, len(used), path.name)
    if unused:
        groups = Counter(key.partition(".")[0] for key in unused)
        first = {key.partition(".")[0]: key for key in reversed(unused)}
        names = [f"{key}.* ({n})" if n > 1 else first[key] for key, n in groups.items()]
        log.warning("These tensors of %s were not used: %s.", path.name, ", ".join(names))
    if (
        "decoder_embed.weight" in stored
    ):  # MAE normalises so, whatever timm's weights of this name do
        backbone.pretrained_cfg |= {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}
    backbone.pretrained_cfg |= {"source_file": f"{path.name}, SHA-256 {file_digest(path)}"}


def _read(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix.casefold() == ".safetensors":
            return load_file(path)
        # MAE's checkpoints keep their command line as a Namespace, which is plain data.
        with torch.serialization.safe_globals([argparse.Namespace]):
            content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        while inner := [key for key in _CONTAINERS if isinstance(content.get(key), Mapping)]:
            content = content[inner[0]]
        return {str(key): value for key, value in content.items() if isinstance(value, Tensor)}
    except Exception as error:  # each reader has its own
        raise RetifuseError(
            f"{path} is damaged, or holds Python objects besides its tensors "
            f"({type(error).__name__}). Download it again, or save the network's state_dict() "
            "alone, as .safetensors."
        ) from error


def _without_prefix(tensors: dict[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Training code wraps a backbone, so that its names start with `module.` or the like."""
    votes = Counter(
        key[:at]
        for key in tensors
        for at in (0, *(at + 1 for at, sign in enumerate(key) if sign == "."))
        if key[at:] in own
    )
    prefix = max(votes, key=votes.__getitem__, default="")
    prefix *= 2 * votes[prefix] > len(own)
    return {key.removeprefix(prefix): value for key, value in tensors.items()}


def _converted(
    tensors: dict[str, Tensor], backbone: nn.Module, name: str, path: Path
) -> dict[str, Tensor]:
    """timm renames the original authors' tensors, and resizes position embeddings."""
    convert = getattr(sys.modules[type(backbone).__module__], "checkpoint_filter_fn", None)
    try:
        return dict(convert(dict(tensors), backbone)) if convert else tensors
    except Exception as error:  # it assumes that they fit
        raise _misfit(path, name, cause_of(error)) from error


def _misfit(path: Path, name: str, cause: str) -> RetifuseError:
    return RetifuseError(
        f"{path} does not fit the backbone {name}: {cause}. Name the file's own architecture "
        "with --backbone; RETFound's is vit_large_patch16_224."
    )
