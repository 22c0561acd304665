"""Decoding the text that spreadsheets and GIS programs save."""

import codecs
import re
from contextlib import suppress
from pathlib import Path

from tassel_edge.errors import DatasetError

# Any bytes decode as Windows-1252, but only other scripts have long runs of non-ASCII letters.
_NON_LATIN_PATTERN = re.compile(rb"[\x80-\x9f\xa1-\xff]{4}")


def decode_text(
    content: bytes,
    path: Path,
    *,
    declared_encoding: str = "",
    advice: str = "Save the file with UTF-8 encoding.",
) -> str:
    """Return `content` as text, without a byte order mark and with `\\n` line endings.

    Args:
        content: UTF-8, Windows-1252, UTF-16 with a byte order mark, or `declared_encoding`.
        path: The file, for the error message.
        declared_encoding: The encoding that the file names, if any.
        advice: The last sentence of the error message.

    Raises:
        DatasetError: `content` is in none of those encodings.
    """
    for encoding in _list_candidate_encodings(content, declared_encoding):
        with suppress(ValueError, LookupError):
            return content.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    raise DatasetError(f"the text is not UTF-8, UTF-16 or Windows-1252. {advice}", path=path)


def _list_candidate_encodings(content: bytes, declared_encoding: str) -> list[str]:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return ["utf-16"]
    if content.startswith(codecs.BOM_UTF8):
        return ["utf-8-sig"]
    encodings = ["utf-8"]
    with suppress(ValueError, LookupError):
        # Programs declare these by default, whichever encoding they write.
        if not codecs.lookup(declared_encoding).name.endswith(("8859-1", "1252", "utf-16")):
            encodings.insert(0, declared_encoding)
    if not _NON_LATIN_PATTERN.search(content):
        encodings.append("cp1252")
    return encodings
