"""Collect about 200 openly licensed photos from Debian 12 packages: python scripts/fetch_photos.py FOLDER

About one in eight goes to FOLDER/holdout and the rest to FOLDER/train. FOLDER/credits gets each package's copyright
file, which names the photographers and licences.
"""

import io
import re
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from fumo_priors.runtime.files import write_whole

# The patterns leave out drawings and repeated sizes.
PACKAGES = {
    "gcompris-qt-data": r"/(erase|details|explore_(monuments|farm_animals|world_animals|world_music))\.rcc$",
    "libjxl-testdata": r"/500px/\w+_srgb8\.png$",
    "lomiri-wallpapers-16.04": r"/backgrounds/(?!umang|analog)[^/]+\.jpg$",
    "lomiri-wallpapers-20.04": r"/Kleiber[^/]+\.jpg$",
    "mate-backgrounds": r"/nature/\w+\.jpg$",
    "palapeli-data": r"/collection/[\w-]+\.jpg$",
    "plasma-workspace-wallpapers": (
        r"/(BytheWater|ColdRipple|ColorfulCups|EveningGlow|FallenLeaf|Grey|Kite|OneStandsOut|Path|summer_1am)"
        r"/contents/images/2560x1600\.jpg$"
    ),
    "tuxpaint-data": r"/templates/\w+\.jpg$",
}
SHORTEST_SIDE = 340


def pictures(file: Path) -> Iterator[tuple[str, bytes]]:
    data = file.read_bytes()
    if file.suffix != ".rcc":
        yield (f"{file.parents[2].name}.jpg" if file.stem[0].isdigit() else file.name), data
        return
    # A Qt resource file holds its WebP images as they are, one after another.
    for number, header in enumerate(re.finditer(rb"RIFF(....)WEBP", data, re.DOTALL)):
        end = header.start() + 8 + int.from_bytes(header[1], "little")
        yield f"{file.stem}-{number}.webp", data[header.start() : end]


def fetch(package: str, pattern: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["apt-get", "download", "-qq", package], cwd=scratch, check=True)
        subprocess.run(["dpkg", "--extract", next(Path(scratch).glob("*.deb")), scratch], check=True)
        write_whole(folder / "credits" / package, Path(scratch, "usr/share/doc", package, "copyright").read_bytes())
        for file in Path(scratch).rglob("*"):
            if re.search(pattern, str(file)) and not file.is_symlink():
                for name, data in pictures(file):
                    image = Image.open(io.BytesIO(data))
                    if image.mode == "RGB" and min(image.size) >= SHORTEST_SIDE:
                        split = "train" if zlib.crc32(name.encode()) % 8 else "holdout"
                        write_whole(folder / split / package / name, data)


if __name__ == "__main__":
    for package, pattern in PACKAGES.items():
        fetch(package, pattern, Path(sys.argv[1]))
