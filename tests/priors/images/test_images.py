"""Photos as people have them."""

import io
import os
import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from helpers import assert_same_sample, fumo, photo, save, write_lines, write_pairs
from PIL import Image, ImageOps

from fumo_priors import inspect_store, open_store
from fumo_priors.errors import BadInput
from fumo_priors.images import pixels as images
from fumo_priors.images import png
from fumo_priors.images.metadata import png_like
from fumo_priors.images.pixels import open_picture, read_image

CLEAN = photo(0)


def exif(orientation):
    data = Image.Exif()
    data[0x0112] = orientation
    return data.tobytes()


def png_header(width, height):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(bytes(99)))


def test_every_lossless_form_gives_the_same_priors(tmp_path, store, precompute):
    folder, image = tmp_path / "my photos", Image.fromarray(CLEAN)
    colour = [
        "a.PNG",
        "Café über 照片.png",
        "sub/a.PNG",
        "a.bmp",
        "a.TIF",
        "a.webp",
        "a.ppm",
        "a.jp2",
        "rgba.png",
        "cmyk.tiff",
    ]
    for name in colour:
        save(folder / name, image.convert({"rgba": "RGBA", "cmyk": "CMYK"}.get(name[:4], "RGB")), lossless=True)
    for name in ("16.png", "16.tif"):
        cv2.imwrite(str(folder / name), CLEAN[..., ::-1].astype(np.uint16) * 257)
    save(folder / "turned.png", image.transpose(Image.Transpose.ROTATE_90), exif=exif(6))
    save(folder / "png.jpg", image, format="PNG")
    grey, palette = image.convert("L"), image.quantize()
    save(folder / "grey rgb.png", grey.convert("RGB"))
    save(folder / "grey.png", grey)
    save(folder / "grey alpha.png", grey.convert("LA"))
    for name in ("grey 16.png", "grey 16.tif"):
        save(folder / name, np.asarray(grey).astype(np.uint16) * 257)
    save(folder / "palette rgb.png", palette.convert("RGB"))
    save(folder / "palette.png", palette, transparency=bytes([255] * 256))
    for hidden in (".hidden.png", "._a.png", "__MACOSX/a.png", ".cache/a.png", "notes.txt"):
        (folder / hidden).parent.mkdir(exist_ok=True)
        (folder / hidden).write_text("not a photo")

    assert not precompute(folder, store).failures
    opened = open_store(store)
    assert len(opened) == len(colour) + 11
    for name, sample in opened.items():
        clean = "grey rgb.png" if "grey" in name else "palette rgb.png" if "palette" in name else "a.PNG"
        assert_same_sample(sample, opened[clean])


@pytest.mark.parametrize(("name", "mode"), [("a.jpg", "RGB"), ("a.JPEG", "CMYK"), ("a.HEIC", "RGB"), ("a.webp", "RGB")])
def test_lossy_forms_give_nearly_the_same_priors(tmp_path, store, precompute, name, mode):
    save(tmp_path / "photos" / name, Image.fromarray(CLEAN).convert(mode), quality=98)
    save(tmp_path / "photos/clean.png", CLEAN)
    precompute(tmp_path / "photos", store)
    lossy, clean = open_store(store)[name], open_store(store)["clean.png"]
    assert np.abs(lossy.intensity - clean.intensity).mean() < 1 / 255
    assert np.abs(lossy.mixed - clean.mixed.astype(int)).mean() < 4


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "heic", "avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_once(tmp_path, suffix, orientation):
    upright = ImageOps.exif_transpose(Image.open(save(tmp_path / "truth.png", CLEAN, exif=exif(orientation))))
    file = save(tmp_path / f"a.{suffix}", CLEAN, exif=exif(orientation), **{"quality": 98} if suffix != "tif" else {})
    assert open_picture(file).shape == upright.size[::-1]
    assert np.abs(read_image(file) - np.asarray(upright).astype(int)).mean() < 4


def test_a_huge_photo_is_shrunk_before_it_is_turned(tmp_path, monkeypatch):
    file = save(tmp_path / "a.png", photo(0, 400, 600), exif=exif(6))
    usual = read_image(file, size=(75, 50))
    monkeypatch.setattr(images, "_SHRINK_EARLY_PIXELS", 0)
    assert np.abs(read_image(file, size=(75, 50)) - usual.astype(int)).max() <= 1


def test_bad_inputs_are_listed_with_their_causes_and_the_rest_is_finished(tmp_path, store):
    write_pairs(tmp_path, 3)
    for name in ("cut.jpg", "cut.png", "cut.webp", "cut.heic", "cut.tif", "cut.bmp"):
        data = save(tmp_path / name, CLEAN).read_bytes()
        (tmp_path / name).write_bytes(data[: len(data) // 2])
    (tmp_path / "empty.png").touch()
    (tmp_path / "huge.png").write_bytes(png_header(15_000, 14_000))
    (tmp_path / "vast.png").write_bytes(png_header(100_000, 100_000))
    save(tmp_path / "small.png", photo(0, 60, 85))
    save(tmp_path / "strip.png", photo(0, 1, 3000))
    save(tmp_path / "float.tif", CLEAN[..., 0].astype(np.float32))
    causes = {"gone.png": "missing", "huge.png": "200 megapixels", "vast.png": "200 megapixels"}
    causes |= {"empty.png": "truncated", "strip.png": "--size native", "float.tif": "32-bit"}
    causes |= {"cut.jpg": "truncated", "cut.png": "truncated", "cut.bmp": "truncated"}
    causes |= {name: name for name in ("cut.webp", "cut.heic", "cut.tif")}
    rows = [{"mixed": name} for name in causes]
    rows += [
        {"mixed": f"blended/{n}.png", "target": t} for n, t in enumerate(["small.png", "cut.png", "blended/0.png"])
    ]
    causes |= {"blended/0.png": "170×120, its target 85×60", "blended/1.png": "cut.png"}

    manifest = write_lines(tmp_path / "m.jsonl", rows)
    result = fumo("precompute", manifest, "-o", store, "--model", "brightness", status=1)
    failures = {one["id"]: one["cause"] for one in inspect_store(store)["failures"]}
    assert failures.keys() == causes.keys() and open_store(store).ids == ["blended/2.png"]
    for name, cause in causes.items():
        assert cause in failures[name] and f"{name}: {failures[name]}" in result.stderr
    assert "Warning" not in result.stderr


def test_a_photo_just_under_the_limit_passes_the_header_check(tmp_path):
    (file := tmp_path / "a.png").write_bytes(png_header(16_320, 12_240))
    assert open_picture(file).shape == (12_240, 16_320)


def test_tiffs_are_read_rightly_or_fail_by_name(tmp_path):
    file, deep, grey = tmp_path / "a.tif", CLEAN.astype(np.uint16) * 257, CLEAN[..., [1, 1, 1]]
    tifffile.imwrite(file, deep.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    np.testing.assert_array_equal(read_image(file), CLEAN)
    for image in (~deep[..., 1], ~CLEAN[..., 1]):
        tifffile.imwrite(file, image, photometric="miniswhite")
        np.testing.assert_array_equal(read_image(file), grey)
    tifffile.imwrite(file, CLEAN)
    tifffile.imwrite(file, CLEAN[::8, ::8], append=True, subfiletype=1)
    np.testing.assert_array_equal(read_image(file), CLEAN)

    tifffile.imwrite(file, deep[..., 1])
    with tifffile.TiffFile(file, mode="r+") as opened:
        opened.pages[0].tags["BitsPerSample"].overwrite(12)
    with pytest.raises(BadInput, match="12 bits"):
        read_image(file)
    for kind in (np.float32, np.float16, np.int16, np.uint32):
        tifffile.imwrite(file, CLEAN.astype(kind), photometric="rgb")
        with pytest.raises(BadInput, match="no agreed white"):
            read_image(file)


@pytest.mark.parametrize("suffix", ["tif", "gif", "webp", "png"])
def test_further_pages_and_frames_are_never_dropped(tmp_path, suffix):
    file = save(tmp_path / f"a.{suffix}", CLEAN, save_all=True, append_images=[Image.fromarray(photo(1))])
    with pytest.raises(BadInput, match="2 pages or frames"):
        read_image(file)


def test_exif_after_a_pngs_pixels_counts(tmp_path):
    data = save(tmp_path / "a.png", np.rot90(CLEAN)).read_bytes()
    late = png.with_chunks(data, [(b"eXIf", exif(6)[6:])])[1]
    (tmp_path / "a.png").write_bytes(data[:-12] + late + data[-12:])
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), CLEAN)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("block", [b"MM\0*", b"not exif at all", b"II*\0\xff\xff\xff\xff"])
def test_junk_exif_and_huge_profiles_cost_no_pixel(tmp_path, suffix, block):
    plain = read_image(save(tmp_path / f"plain.{suffix}", CLEAN))
    file = save(tmp_path / f"odd.{suffix}", CLEAN, exif=b"Exif\0\0" + block, icc_profile=bytes(1_200_000))
    np.testing.assert_array_equal(read_image(file), plain)
    assert png_like(open_picture(file), plain, {})


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(tmp_path, progressive):
    whole = read_image(file := save(tmp_path / "a.jpg", CLEAN, quality=95, progressive=progressive))
    data = file.read_bytes()
    file.write_bytes(data[:-2])
    np.testing.assert_array_equal(read_image(file), whole)
    for cut in (10, 200, 3000):
        file.write_bytes(data[:-cut])
        with pytest.raises(BadInput, match="truncated"):
            read_image(file)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "gif", "bmp", "heic", "avif"])
def test_no_damage_to_a_file_raises_anything_but_its_own_failure(tmp_path, suffix):
    data, rng = (
        save(file := tmp_path / f"a.{suffix}", photo(0, 24, 32), exif=exif(3)).read_bytes(),
        np.random.default_rng(0),
    )
    for _ in range(40):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[rng.integers(min(400, len(data)), size=3)] = rng.integers(256, size=3)
        file.write_bytes(damaged.tobytes())
        try:
            assert read_image(file).shape == (*open_picture(file).shape, 3)
        except BadInput as error:
            assert file.name in str(error)


def test_a_pipe_with_a_photos_name_does_not_hang(tmp_path):
    os.mkfifo(tmp_path / "a.jpg")
    with pytest.raises(BadInput, match="not a file"):
        read_image(tmp_path / "a.jpg")


def result_of(file):
    return io.BytesIO(b"".join(png_like(open_picture(file), read_image(file), {})))


def test_a_result_keeps_transparency_and_date_but_no_location(tmp_path):
    tags = Image.Exif()
    tags[0x0112], tags[0x8769], tags[0x8825] = 6, {0x9003: "2020:01:02 03:04:05"}, {1: "N", 2: (1.0, 2.0, 3.0)}
    rgba = np.dstack([CLEAN, photo(1)[..., 0]])
    result = Image.open(result_of(save(tmp_path / "a.png", np.rot90(rgba), exif=tags)))
    np.testing.assert_array_equal(np.asarray(result), rgba)
    assert list(result.getexif()) == [0x8769] and result.getexif().get_ifd(0x8769) == {0x9003: "2020:01:02 03:04:05"}


def test_a_result_keeps_a_colour_space_that_has_no_profile(tmp_path):
    display_p3 = (b"cICP", bytes([12, 13, 0, 1]))
    (tmp_path / "a.png").write_bytes(b"".join(png.with_chunks(images.encode(CLEAN), [display_p3])))
    save(tmp_path / "a.heic", CLEAN, color_primaries=12, transfer_characteristics=13)
    for name in ("a.png", "a.heic"):
        assert list(png.chunks(result_of(tmp_path / name), b"cICP")) == [display_p3]
    (adobe := Image.Exif())[0x8769] = {0xA001: 0xFFFF, 0xA005: {1: "R03"}}
    info = Image.open(result_of(save(tmp_path / "a.jpg", CLEAN, exif=adobe))).info
    assert info["chromaticity"][4:6] == (0.21, 0.71) and info["gamma"] == pytest.approx(1 / 2.2, abs=1e-3)


@pytest.mark.parametrize(
    ("mode", "compression"), [("YCbCr", None), ("LAB", None), ("RGB", "zstd"), ("RGB", "lzma"), ("RGB", "jpeg")]
)
def test_rarer_tiffs(tmp_path, mode, compression):
    turned = Image.fromarray(np.rot90(CLEAN)).convert(mode)
    file = save(tmp_path / "a.tif", turned, compression=compression, exif=exif(6))
    assert np.abs(read_image(file) - CLEAN.astype(int)).mean() < 5 and open_picture(file).shape == CLEAN.shape[:2]


def test_exif_in_imagemagicks_text_chunk_counts(tmp_path):
    text = png.text_chunk("Raw profile type exif", f"\nexif\n{len(exif(6))}\n{exif(6).hex()}\n")
    (tmp_path / "a.png").write_bytes(b"".join(png.with_chunks(images.encode(np.rot90(CLEAN)), [text])))
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), CLEAN)


def test_a_jpeg_with_an_end_marker_but_not_all_its_pixels_fails(tmp_path):
    data = (file := save(tmp_path / "a.jpg", CLEAN, quality=95)).read_bytes()
    for damaged in (data[: len(data) // 2] + data[-2:], data[:4000] + data[4512:]):
        file.write_bytes(damaged)
        with pytest.raises(BadInput, match="truncated or damaged"):
            read_image(file)


@pytest.mark.parametrize("scale", [1, 2, 8])
@pytest.mark.parametrize(
    "options", [{"subsampling": 0}, {"subsampling": 1}, {"subsampling": 2}, {"progressive": True}, {"keep_rgb": True}]
)
def test_a_harmless_flaw_in_a_jpeg_changes_no_pixel(tmp_path, capfd, options, scale):
    """Sound and flawed files go through different decoders."""
    sound = save(tmp_path / "sound.jpg", photo(0, 120, 168), **options)
    (flawed := tmp_path / "flawed.jpg").write_bytes(sound.read_bytes().replace(b"\xff\xdb", b"junk\xff\xdb", 1))
    pixels = open_picture(sound).pixels(scale=scale)
    assert pixels.shape == (120 // scale, 168 // scale, 3)
    assert np.array_equal(pixels, open_picture(flawed).pixels(scale=scale)) and not capfd.readouterr().err


@pytest.mark.parametrize("shrink", [1, 2])
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_no_pixel_of_a_jpeg_is_made_up(tmp_path, options, mode, shrink):
    file = save(tmp_path / "a.jpg", Image.fromarray(photo(0, 400, 500)).convert(mode), quality=95, **options)
    assert open_picture(file).pixels(shrink).shape == (400 // shrink, 500 // shrink, 3)
    data = file.read_bytes()
    start = data[: len(data) * 9 // 10]
    for damaged in (start + b"\xff\xd9", start + b"\xff\xd9" + bytes(100), start + data[len(start) + 1500 :]):
        file.write_bytes(damaged)
        with pytest.raises(BadInput, match=r"a\.jpg: it is truncated or damaged"):
            open_picture(file).pixels(shrink)
