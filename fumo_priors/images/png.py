"""A PNG's chunks. They hold what no decoder here gives: late EXIF, `cICP`, and fumo's own marks."""

import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import IO

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEADER_END = len(SIGNATURE) + 25

Chunk = tuple[bytes, bytes]  # Its four-letter kind, and its data.


def chunks(file: IO[bytes], *kinds: bytes) -> Iterator[Chunk]:
    """Those of these kinds, wherever they stand. Another format has none."""
    if file.read(len(SIGNATURE)) != SIGNATURE:
        return
    while len(header := file.read(8)) == 8:
        length, kind = struct.unpack(">I4s", header)
        if kind in (b"IEND", bytes(4)):
            return
        following = file.tell() + length + 4
        if kind in kinds:
            yield kind, file.read(length)
        file.seek(following)


def texts(file: IO[bytes]) -> dict[str, str]:
    parts = (data.decode("latin-1").partition("\0") for _, data in chunks(file, b"tEXt"))
    return {keyword: text for keyword, _, text in parts}


def exif(file: IO[bytes]) -> bytes | None:
    """From its own chunk, or from the text in which ImageMagick writes it as hexadecimal."""
    for kind, data in sorted(chunks(file, b"eXIf", b"tEXt", b"zTXt")):
        keyword, _, text = data.partition(b"\0")
        if kind == b"eXIf":
            return data
        if keyword in (b"Raw profile type exif", b"Raw profile type APP1"):
            text = zlib.decompressobj().decompress(text[1:], 2**20) if kind == b"zTXt" else text
            return bytes.fromhex(text.decode().split("\n", 3)[3])
    return None


def text_chunk(keyword: str, text: str) -> Chunk:
    return b"tEXt", f"{keyword}\0{text}".encode("latin-1")


def with_chunks(png: bytes, added: Iterable[Chunk]) -> list[bytes]:
    """The file's pieces, with `added` straight after its header."""
    encoded = [
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data)) for kind, data in added
    ]
    return [png[:_HEADER_END], *encoded, png[_HEADER_END:]]
