"""Decoding of image files: color modes, bit depths, alpha, orientation and invalid files."""

import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps
from skimage import data

import voc_fv
from voc_fv.errors import DataError
from voc_fv.images import ImageSize, load_image, read_image_metadata

CAT = Image.fromarray(data.cat()[100:160, 150:240])
COLOR = np.asarray(ImageOps.autocontrast(CAT))
GRAY = np.asarray(ImageOps.autocontrast(CAT.convert("L")))
COLOR_10_BIT = COLOR * np.uint16(4)


def load_pixels(filename):
    """Return the pixels of the file `filename`, after asserting that its metadata has the same height and width."""
    pixels = load_image(Path(filename), ImageSize())
    assert read_image_metadata(Path(filename))[1:3] == pixels.shape[:2]
    return pixels


def extract_hog(filename):
    """Return the HOG descriptors of the image file `filename`."""
    return voc_fv.dense_hog(load_image(Path(filename), ImageSize())).vectors


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("L", "jpg"),
        ("RGB", "jpg"),
        ("CMYK", "jpg"),
        ("RGBA", "png"),
        ("LA", "png"),
        ("P", "png"),
        ("P", "gif"),
        ("1", "png"),
    ],
)
def test_every_mode_decodes_like_its_rgb_png(mode, suffix):
    CAT.convert(mode).save(f"image.{suffix}")
    Image.open(f"image.{suffix}").convert("RGB").save("8_bit.png")
    np.testing.assert_array_equal(extract_hog(f"image.{suffix}"), extract_hog("8_bit.png"))


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("suffix", ["png", "tif", "pgm", "ppm", "jp2"])
def test_every_bit_depth_in_uint16_decodes_like_the_8_bit_image(suffix, bits):
    for expected in {"pgm": [GRAY], "ppm": [COLOR]}.get(suffix, [GRAY, COLOR]):
        values = expected.astype(np.uint16) << (bits - 8)
        lossless_options = [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000] if suffix == "jp2" else []
        cv2.imwrite(f"16_bit.{suffix}", values[..., ::-1] if values.ndim == 3 else values, lossless_options)
        np.testing.assert_array_equal(load_pixels(f"16_bit.{suffix}"), expected)


@pytest.mark.parametrize("hot_pixel", [False, True])
@pytest.mark.parametrize("offset", [1100, 30_000])
def test_low_contrast_16_bit_image_keeps_its_levels(offset, hot_pixel):
    values = GRAY.astype(np.uint16) + offset
    if hot_pixel:
        values[0, 0] = 65535
    tifffile.imwrite("low_contrast.tif", values)
    np.testing.assert_allclose(load_pixels("low_contrast.tif")[1:], GRAY[1:], atol=1)


@pytest.mark.parametrize(("dtype", "no_data"), [(np.uint16, 65535), (np.int16, -32768)])
def test_no_data_margin_does_not_reduce_contrast(dtype, no_data):
    values = np.pad(GRAY.astype(dtype) * 4, ((3, 0), (0, 0)), constant_values=no_data)
    tifffile.imwrite("map.tif", values)
    interior = load_pixels("map.tif")[3:]
    assert interior.std() >= GRAY.std() and np.corrcoef(interior.ravel(), GRAY.ravel())[0, 1] > 0.999


def test_git_lfs_pointer_error_suggests_git_lfs_pull():
    Path("1.jpg").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(DataError, match="git lfs pull"):
        load_pixels("1.jpg")


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        pytest.param(~GRAY, {"photometric": "miniswhite"}, GRAY, id="white is zero"),
        pytest.param(~(GRAY * np.uint16(257)), {"photometric": "miniswhite"}, GRAY, id="white is zero, 16 bits"),
        pytest.param(1023 - GRAY * np.uint16(4), {"photometric": "miniswhite"}, GRAY, id="white is zero, 10 bits"),
        pytest.param((GRAY - np.int16(128)).astype(np.int8), {}, GRAY, id="signed"),
        pytest.param(GRAY * np.int16(16) - 1000, {}, GRAY, id="signed, 12 bits"),
        pytest.param(COLOR_10_BIT, {"byteorder": ">"}, COLOR, id="big-endian"),
        pytest.param(np.dstack([COLOR_10_BIT, GRAY]), {"extrasamples": ["unspecified"]}, COLOR, id="a fourth band"),
    ],
)
def test_tiff_is_decoded_according_to_its_tags(values, options, expected):
    tifffile.imwrite("image.tif", values, **options)
    np.testing.assert_array_equal(load_pixels("image.tif"), expected)


@pytest.mark.parametrize(
    ("values", "cause"),
    [(GRAY / np.float32(255), "float"), (COLOR / np.float32(255), "float32"), (COLOR.astype(np.int16), "int16")],
)
def test_unsupported_tiff_error_names_the_pixel_type(values, cause):
    tifffile.imwrite("image.tif", values, photometric="rgb" if values.ndim == 3 else None)
    with pytest.raises(DataError, match=rf"image\.tif: .*{cause} "):
        read_image_metadata(Path("image.tif"))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(("foreground", "expected"), [(0, 255 - GRAY), (1, GRAY)], ids=["black", "white"])
def test_drawing_in_the_alpha_channel_is_visible(dtype, foreground, expected):
    white = np.iinfo(dtype).max
    cv2.imwrite(
        "drawing.png", np.dstack([np.full(COLOR.shape, foreground * white, dtype), GRAY.astype(dtype) * (white // 255)])
    )
    np.testing.assert_array_equal(load_pixels("drawing.png"), np.dstack([expected] * 3))


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_transparent_pixels_are_composited_over_white(suffix):
    masked_image = Image.fromarray(np.dstack([COLOR, np.where(GRAY > 128, 255, 0).astype(np.uint8)]))
    masked_image.save(f"masked.{suffix}", lossless=True, exact=True)
    expected = Image.alpha_composite(Image.new("RGBA", masked_image.size, "white"), masked_image).convert("RGB")
    np.testing.assert_array_equal(load_pixels(f"masked.{suffix}"), expected)


@pytest.mark.parametrize(("mode", "suffix"), [("P", "png"), ("P", "gif"), ("L", "png"), ("I;16", "png")])
def test_transparency_key_is_decoded_as_white(mode, suffix):
    values = np.where(GRAY > 128, GRAY, 0)
    Image.fromarray(values).convert(mode).save(f"keyed.{suffix}", transparency=0)
    np.testing.assert_array_equal(np.atleast_3d(load_pixels(f"keyed.{suffix}"))[..., 0], np.where(values, values, 255))


def create_exif(orientation):
    """Return EXIF data with the Orientation tag set to `orientation`."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_is_applied_at_8_and_16_bits(orientation):
    Image.fromarray(COLOR).save("8_bit.png", exif=create_exif(orientation))
    expected = ImageOps.exif_transpose(Image.open("8_bit.png"))
    png = cv2.imencode(".png", COLOR_10_BIT[..., ::-1])[1].tobytes()
    chunk = b"eXIf" + create_exif(orientation)[6:]
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    Path("16_bit.png").write_bytes(png[:33] + chunk + png[33:])
    tags = {"extratags": [(ExifTags.Base.Orientation, "H", 1, orientation)], "photometric": "rgb"}
    tifffile.imwrite("8_bit.tif", COLOR, **tags)
    tifffile.imwrite("16_bit.tif", COLOR_10_BIT, **tags)
    tifffile.imwrite("planes.tif", COLOR_10_BIT.transpose(2, 0, 1), planarconfig="separate", **tags)
    for filename in ("8_bit.png", "16_bit.png", "8_bit.tif", "16_bit.tif", "planes.tif"):
        np.testing.assert_array_equal(load_pixels(filename), expected, err_msg=filename)


@pytest.mark.parametrize("suffix", ["jpg", "webp", "avif", "heic"])
def test_exif_orientation_is_applied_in_phone_formats(suffix):
    rotated_image = Image.fromarray(np.rot90(COLOR))
    # Write HEIC without registering the Pillow plugin, so that the test checks that load_image registers it.
    writer = pillow_heif.from_pillow(rotated_image) if suffix == "heic" else rotated_image
    writer.save(f"phone.{suffix}", exif=create_exif(6), quality=95)
    assert np.abs(load_pixels(f"phone.{suffix}") - COLOR.astype(int)).mean() < 4


def test_orientation_is_applied_despite_a_malformed_exif_tag():
    entries = [(274, 3, 1, b"\6\0\0\0"), (282, 2, 3, b"72\0\0")]  # XResolution has type ASCII
    packed_entries = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + packed_entries + bytes(4)
    CAT.save("rotated.jpg", exif=exif)
    np.testing.assert_array_equal(load_pixels("rotated.jpg"), np.rot90(Image.open("rotated.jpg"), -1))


@pytest.mark.parametrize("suffix", ["tif", "gif", "png"])
def test_multipage_file_gives_its_first_page_and_page_count(suffix):
    first_page, *other_pages = (Image.fromarray(page) for page in (GRAY, ~GRAY, GRAY // 2))
    first_page.save(f"stack.{suffix}", save_all=True, append_images=other_pages)
    assert read_image_metadata(Path(f"stack.{suffix}")).page_count == 3
    np.testing.assert_array_equal(np.atleast_3d(load_pixels(f"stack.{suffix}"))[..., 0], GRAY)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "gif", "bmp", "webp"])
def test_metadata_scan_rejects_a_truncated_file(suffix):
    CAT.save(path := Path(f"truncated.{suffix}"))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(DataError, match=rf"truncated\.{suffix}: "):
        read_image_metadata(path)


def test_longer_side_is_scaled_to_between_min_side_and_max_side():
    assert ImageSize().compute_scaled_shape(375, 500) == (375, 500)
    assert ImageSize().compute_scaled_shape(1, 9000) == (1, 512)
    assert ImageSize(min_side=96).compute_scaled_shape(8, 6) == (96, 72)
    CAT.resize((3000, 2000)).save("large.jpg")
    assert load_image(Path("large.jpg"), ImageSize()).shape == (341, 512, 3)


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("side", [11_000, 60_000])
def test_oversized_image_is_rejected_from_its_header(side):
    CAT.save("huge.png")
    content = bytearray(Path("huge.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    Path("huge.png").write_bytes(content)
    with pytest.raises(DataError, match=r"huge\.png: the image is over the limit of 120 megapixels"):
        read_image_metadata(Path("huge.png"))
