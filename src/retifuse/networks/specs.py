"""What a network is made of, as a recipe states it."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from retifuse.settings import Settings

SMALL_VIT = "small-vit"


class VitSpec(Settings):
    patch: PositiveInt = 6
    width: int = Field(default=64, gt=0, multiple_of=2)
    depth: PositiveInt = 8
    heads: PositiveInt = 4
    head_width: PositiveInt = 64
    block_mlp: PositiveInt = 128
    mlp: tuple[PositiveInt, ...] = (2048, 1024)
    position_base: float = Field(default=1000, gt=1)
    dropout: float = Field(default=0.1, ge=0, lt=1)


class StreamSpec(Settings):
    backbone: str = Field(pattern=r"^[\w.-]+$")  # a timm name, or SMALL_VIT
    size: int | None = Field(default=None, ge=16, le=2048)  # if not the preprocessed size
    pool: Literal["average", "flatten"] = "average"
    pretrained: bool = True  # the small ViT has no such weights, and always starts at random
    attention: bool = False  # over a CNN's last feature map
    drop_path: float = Field(default=0, ge=0, lt=1)
    vit: VitSpec | None = None

    @model_validator(mode="after")
    def _vit_settings_need_the_vit(self) -> Self:
        if self.vit and self.backbone != SMALL_VIT:
            raise ValueError(f"vit settings belong to the backbone {SMALL_VIT!r} only")
        return self


class FusionSpec(Settings):
    method: Literal["concat", "sum"] = "concat"
    width: PositiveInt = 1024  # that `sum` projects each stream to


class HeadSpec(Settings):
    hidden: tuple[PositiveInt, ...] = ()
    dropout: float = Field(default=0.0, ge=0, lt=1)
    blocks: tuple[tuple[PositiveInt, ...], ...] = ()  # each is a batch norm, then dense layers
