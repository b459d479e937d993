"""Reads a text file as editors on any system save it, or says what is wrong with it."""

import codecs
import re
import unicodedata
from pathlib import Path

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
OTHER_FORMATS = {
    b"%PDF-": "a PDF document",
    b"{\\rtf": "an RTF document",
    b"PK\x03\x04": "a zip archive or an Office document",
    b"\x1f\x8b": "compressed with gzip",
}
CONTROL_CHARACTER = re.compile(r"[\x00-\x06\x0e-\x19\x1c-\x1f]")


def read_text(path: Path, encoding: str | None = None) -> str:
    """Return the file's text, with `\\n` line ends and composed accents. Raise `ValueError` if it has none."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    for signature, description in OTHER_FORMATS.items():
        if data.startswith(signature):
            raise ValueError(f"{path} is {description}; save or unpack it as plain text first")
    encoding = encoding or detect_encoding(data)
    try:
        text, undecodable = data.decode(encoding), None
    except UnicodeDecodeError as error:
        text, undecodable = data.decode(encoding, errors="replace"), error.start
    except LookupError:
        raise ValueError(f"there is no text encoding named {encoding!r}; try utf-8, utf-16 or cp1252") from None
    if control := CONTROL_CHARACTER.search(text):
        raise ValueError(
            f"{path} is not text: read as {encoding}, it holds the control character {ord(control[0]):#04x}"
        )
    if undecodable is not None:
        line = data[:undecodable].decode(encoding, errors="replace").count("\n") + 1
        raise ValueError(
            f"{path} is not valid {encoding} at line {line}; "
            "name its encoding with --encoding, such as cp1252 for Western European text from Windows"
        )
    # Joined files have marks in the middle, and DOS ends a file with Ctrl-Z.
    text = re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", "").rstrip("\x1a"))
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return unicodedata.normalize("NFC", text)


def detect_encoding(data: bytes) -> str:
    """Go by the byte order mark. Without one, UTF-16 shows in where the zero bytes of spaces and ASCII fall."""
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if len(data) % 2 == 0 and max(even, odd) > max(len(data) // 40, 10 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"
