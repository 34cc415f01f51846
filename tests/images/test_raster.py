from contextlib import suppress
from itertools import product

import cv2
import numpy as np
import pytest
import tifffile
from drawing import bscan, fundus, save
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from retifuse.errors import UnreadableImageError
from retifuse.images.discovery import find_images
from retifuse.images.pixels import to_grey, to_rgb
from retifuse.images.reader import read_scans

GREY, COLOUR = bscan(), fundus()
PLANES = np.moveaxis(COLOUR, 2, 0)


def pixels_of(source):
    (scan,) = read_scans(source)
    (frame,) = scan.frames
    return frame


@pytest.mark.parametrize("pixels", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.png", {}),
        ("a.bmp", {}),
        ("a.tif", {}),
        ("a.tiff", {"compression": "tiff_lzw"}),
        ("big.tif", {"big_tiff": True}),
        ("a.webp", {"lossless": True}),
        ("A.PNG", {}),
        ("really-png.jpg", {"format": "PNG"}),
        ("no-extension", {"format": "TIFF"}),
    ],
)
def test_every_lossless_form_gives_the_plain_pixels(tmp_path, pixels, name, options):
    read = pixels_of(save(tmp_path / name, pixels, **options))
    assert np.array_equal(to_rgb(read), to_rgb(pixels))


@pytest.mark.parametrize(("mode", "name"), [("P", "a.png"), ("LA", "a.png"), ("RGB", "a.png")])
def test_grey_stored_in_another_mode(tmp_path, mode, name):
    path = save(tmp_path / name, Image.fromarray(GREY).convert(mode))
    assert np.array_equal(to_grey(pixels_of(path)), GREY)


@pytest.mark.parametrize(
    ("mode", "name", "options", "tolerance"),
    [
        ("RGBA", "a.png", {}, 0),
        ("CMYK", "a.tif", {}, 0),
        ("CMYK", "a.jpg", {"quality": 98}, 1.5),
        ("RGB", "a.jpg", {"quality": 98, "progressive": True, "subsampling": 0}, 1.5),
    ],
)
def test_colour_stored_in_another_mode(tmp_path, mode, name, options, tolerance):
    path = save(tmp_path / name, Image.fromarray(COLOUR).convert(mode), **options)
    assert np.abs(pixels_of(path) - COLOUR.astype(int)).mean() <= tolerance


def test_a_transparent_surround_is_black_whatever_it_hides(tmp_path):
    alpha = 255 * COLOUR.any(axis=2).astype(np.uint8)
    path = save(tmp_path / "a.png", np.dstack([fundus(surround=(0, 200, 0)), alpha]))
    assert np.array_equal(pixels_of(path), COLOUR)


@pytest.mark.parametrize(
    ("pixels", "factor"),
    [(GREY, 1), (COLOUR, 1), *product([GREY, GREY // 5, COLOUR], [16, 4095 / 255, 256, 257])],
)
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_deep_pixels_give_the_8_bit_picture(tmp_path, pixels, factor, suffix):
    deep = np.rint(pixels * float(factor)).astype(np.uint16)
    path = tmp_path / f"a.{suffix}"
    cv2.imwrite(str(path), deep[..., ::-1] if deep.ndim == 3 else deep)
    assert np.array_equal(pixels_of(path), pixels)


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_sensor_data_that_uses_all_its_bits(bits):
    fine = np.random.default_rng(0).integers(2 ** (bits - 8), size=GREY.shape)
    assert np.array_equal(pixels_of(((GREY.astype(int) << bits - 8) + fine).astype("u2")), GREY)


def test_a_white_mark_does_not_darken_12_bit_data():
    deep, expected = GREY * np.uint16(16), GREY.copy()
    deep[:3, :3], expected[:3, :3] = 65535, 255
    assert np.array_equal(pixels_of(deep), expected)


@pytest.mark.parametrize("white", [1, 255])
def test_floats_that_overshoot_a_little_are_clipped(white):
    picture, expected = GREY / 255 * white, GREY.copy()
    picture[0, :2], expected[0, :2] = (-0.02 * white, 1.03 * white), (0, 255)
    assert np.array_equal(pixels_of(picture), expected)


@pytest.mark.parametrize(
    ("pixels", "stored", "options"),
    [
        (GREY, (GREY * np.uint16(257)).astype(">u2"), {"byteorder": ">"}),
        (GREY, (GREY / 255).astype("f4"), {}),
        (GREY, 255 - GREY, {"photometric": "miniswhite"}),
        (GREY, (255 - GREY) * np.uint16(257), {"photometric": "miniswhite"}),
        (COLOUR, COLOUR, {"tile": (64, 64), "compression": "zlib"}),
        (COLOUR, np.moveaxis(COLOUR, 2, 0), {"photometric": "rgb", "planarconfig": "separate"}),
        (COLOUR, PLANES * np.uint16(16), {"photometric": "rgb", "planarconfig": "separate"}),
        (COLOUR, COLOUR * np.uint16(257), {"compression": "lzw", "predictor": True}),
        (COLOUR, COLOUR * np.uint16(16), {"tile": (64, 64), "bigtiff": True, "byteorder": ">"}),
        (COLOUR, (COLOUR / 255).astype("f4"), {"photometric": "rgb"}),
        (GREY, GREY / 255, {}),
        (GREY, GREY * np.int16(16), {}),
    ],
)
def test_tiff_as_scientific_software_writes_it(tmp_path, pixels, stored, options):
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    assert np.array_equal(pixels_of(tmp_path / "a.tif"), pixels)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize(
    ("orientation", "stored"), [(3, np.rot90(GREY, 2)), (6, np.rot90(GREY)), (2, GREY[:, ::-1])]
)
def test_exif_rotation_is_applied_once(tmp_path, name, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save(tmp_path / name, stored, exif=exif, lossless=True)
    with path.open("rb") as file, Image.open(file) as image:
        for source in (path, image):
            assert np.abs(to_grey(pixels_of(source)) - GREY.astype(int)).mean() < 3


def test_tiff_pages_are_frames_but_thumbnails_are_not(tmp_path):
    frames = [bscan(seed) for seed in range(4)]
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for frame in frames:
            tiff.write(frame)
        tiff.write(GREY[:32, :32], subfiletype=1)
    assert np.array_equal(read_scans(tmp_path / "a.tif")[0].frames, frames)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_tiff_is_turned_as_an_8_bit_one_is(tmp_path, orientation):
    for name, stored in (("a.tif", COLOUR), ("deep.tif", COLOUR * np.uint16(257))):
        tifffile.imwrite(tmp_path / name, stored, extratags=[(274, "H", 1, orientation)])
    assert np.array_equal(pixels_of(tmp_path / "deep.tif"), pixels_of(tmp_path / "a.tif"))


@pytest.mark.parametrize("compression", [None, "lzw"])
@pytest.mark.parametrize("share", [0.01, 0.3, 0.5, 0.76, 0.95])
def test_a_deep_tiff_volume_is_read_whole_or_not_at_all(tmp_path, compression, share):
    frames, path = np.stack([bscan(seed) for seed in range(5)]), tmp_path / "a.tif"
    tifffile.imwrite(path, frames * np.uint16(16), compression=compression)
    assert np.array_equal(read_scans(path)[0].frames, frames)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(UnreadableImageError, match="truncated"):
        read_scans(path)


def test_a_camera_jpeg_with_a_preview_is_one_picture(tmp_path):
    preview = Image.fromarray(COLOUR[::2, ::2])
    path = save(tmp_path / "a.jpg", COLOUR, format="MPO", save_all=True, append_images=[preview])
    assert pixels_of(path).shape == COLOUR.shape


def test_a_large_jpeg_is_decoded_at_reduced_scale(tmp_path):
    (scan,) = read_scans(save(tmp_path / "a.jpg", cv2.resize(COLOUR, (3000, 2400))))
    assert scan.size == (3000, 2400)
    assert scan.frames[0].shape == (600, 750, 3)


@pytest.mark.parametrize(
    "source", [GREY, GREY[..., None], GREY / 255, GREY.astype(float), GREY.astype(np.int64)]
)
def test_arrays_of_any_type(source):
    assert np.array_equal(pixels_of(source), GREY)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.zeros(100), "not a picture"),
        (np.moveaxis(COLOUR, 2, 0), "channels first"),
        (GREY / 128 - 1, "normalising"),
        (np.full((50, 50), np.nan), "nan"),
        (np.zeros((4, 400)), "at least 16"),
    ],
)
def test_arrays_that_are_no_picture(array, cause):
    with pytest.raises(UnreadableImageError, match=cause):
        read_scans(array)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "empty"), (b"<html>404</html>", "not an image"), (b"FOCTFDA\x01", "Topcon.*export")],
)
def test_files_that_are_no_image_name_the_cause(tmp_path, content, cause):
    (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(UnreadableImageError, match=cause):
        read_scans(tmp_path / "a.jpg")


@given(st.sampled_from(["jpg", "png", "tif", "bmp", "webp"]), st.floats(0.02, 0.95))
def test_a_truncated_file_is_never_read_as_whole(tmp_path_factory, suffix, share):
    path = save(tmp_path_factory.mktemp("cut") / f"a.{suffix}", COLOUR)
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * share)])
    with pytest.raises(UnreadableImageError, match="truncated"):
        read_scans(path)


def test_clutter_is_never_an_image_and_is_counted(tmp_path):
    images = [save(tmp_path / name, GREY, format="PNG") for name in ("a.PNG", "deep/er/IM0001")]
    for name in (".ipynb_checkpoints/a.png", "__MACOSX/a.png", "._a.png", "Thumbs.db", ".DS_Store"):
        save(tmp_path / name, GREY, format="PNG")
    (tmp_path / "notes.txt").write_text("BMI was not recorded")
    with suppress(OSError):  # Windows lets few users make links
        (tmp_path / "deep" / "loop").symlink_to(tmp_path)
    found = find_images(tmp_path)
    assert (found.images, found.passed_over.total()) == (images, 6)
