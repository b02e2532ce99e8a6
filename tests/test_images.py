"""Photos as people have them."""

import struct
import zlib

import cv2
import numpy as np
import pytest
from helpers import assert_same_sample, fumo, photo, save, write_lines, write_pairs
from PIL import Image, ImageOps

from fumo_priors import images, inspect_store, open_store
from fumo_priors.images import read_image, read_shape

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
    colour = ["a.PNG", "Café über 照片.png", "sub/a.PNG", "a.bmp", "a.TIF", "a.webp", "rgba.png", "cmyk.tiff"]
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


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "heic"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_once(tmp_path, suffix, orientation):
    upright = ImageOps.exif_transpose(Image.open(save(tmp_path / "truth.png", CLEAN, exif=exif(orientation))))
    file = save(tmp_path / f"a.{suffix}", CLEAN, exif=exif(orientation), **{"quality": 98} if suffix != "tif" else {})
    with file.open("rb") as opened:
        assert read_shape(opened, file) == upright.size[::-1]
    assert np.abs(read_image(file) - np.asarray(upright).astype(int)).mean() < 4


def test_a_huge_photo_is_shrunk_before_it_is_turned(tmp_path, monkeypatch):
    file = save(tmp_path / "a.png", photo(0, 400, 600), exif=exif(6))
    usual = read_image(file, size=(150, 100))
    monkeypatch.setattr(images, "_SHRINK_EARLY_PIXELS", 0)
    assert np.abs(read_image(file, size=(150, 100)) - usual.astype(int)).max() <= 1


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
    with file.open("rb") as opened:
        assert read_shape(opened, file) == (12_240, 16_320)
