"""A parser for XMP packets that identifies each property by its namespace."""

import re
from collections import ChainMap
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from xml.parsers import expat

# The canonical prefix of each namespace, with a pattern for its URI. Makers vary the scheme, the
# host and the trailing slash of these URIs between firmware versions. The first match applies.
_NAMESPACE_PATTERNS = {
    "rdf": r"22-rdf-syntax-ns|^adobe:ns:meta",
    "camera": r"pix4d\.com|(sensefly|autel|wingtra).*/camera|micasense\.com/1",
    "dji": r"/drone-dji|/drone/|autel",  # Autel uses DJI's property names
    "parrot": r"/drone-parrot",
    "skydio": r"skydio",
    "sentera": r"sentera",
    "flir": r"flir",
    "gpano": r"ns\.google\.com/photos/1\.0/panorama",
    "tiff": r"ns\.adobe\.com/tiff",
}
# The canonical prefixes of undeclared prefixes. Any other undeclared prefix is only lowercased.
_CONVENTIONAL_PREFIXES = {
    "": "rdf",
    "x": "rdf",
    "drone": "dji",
    "drone-dji": "dji",
    "drone-parrot": "parrot",
    "drone-skydio": "skydio",
}
_UNKNOWN_PREFIX = "unknown"
_MAX_NESTING_DEPTH = 32
# Captures the slash of an end tag, the name, the attributes, and the text after the tag.
_TAG_PATTERN = re.compile(r"""<(/?)([\w:.-]+)((?:"[^"]*"|'[^']*'|[^<>"']+)*)>?([^<]*)""")
_ATTRIBUTE_PATTERN = re.compile(r"""(?<![\w:.-])([\w:.-]+)\s*=\s*("[^"]*"|'[^']*')""")


def parse_xmp(packet: str) -> dict[str, list[str]]:
    """Return the non-empty values of each XMP property, in document order.

    A key is a canonical prefix and a name, such as "dji:RelativeAltitude". A struct member's key is
    a path, such as "skydio:CameraOrientationNED/Pitch". An array has one value for each item.
    Entities are never expanded, and parsing stops at a nesting depth of 32.

    Args:
        packet: One or more concatenated packets, which can be malformed or truncated.
    """
    builder = _PropertyBuilder()
    # Expat's own namespace processing rejects undeclared prefixes.
    parser = expat.ParserCreate()
    parser.buffer_text = True
    parser.StartElementHandler = builder.start_element
    parser.EndElementHandler = builder.end_element
    parser.CharacterDataHandler = builder.add_text
    content = packet.rstrip("\0")
    with suppress(expat.ExpatError, RecursionError):
        # Inside this root element, a DTD is a syntax error, so no entity can be declared.
        parser.Parse(f"<packet>{content}</packet>", True)
        if builder.properties:
            return builder.properties
    return _recover_properties(content)


def _recover_properties(packet: str) -> dict[str, list[str]]:
    """Return the properties of a packet that is not well-formed XML.

    Cameras and editors write duplicate attributes, control characters and unescaped ampersands.
    """
    builder = _PropertyBuilder()
    with suppress(RecursionError):
        # The opening tag adopts any attributes that precede the first element.
        for match in _TAG_PATTERN.finditer(f"<packet {packet}"):
            is_end_tag, name, attribute_text, text = match.groups()
            if is_end_tag:
                builder.end_element(name)
                continue
            attributes: dict[str, str] = {}
            for attribute_name, quoted_value in _ATTRIBUTE_PATTERN.findall(attribute_text):
                attributes.setdefault(attribute_name, quoted_value[1:-1])
            builder.start_element(name, attributes)
            if attribute_text.endswith("/"):
                builder.end_element(name)
            elif text.strip() and match.end() < match.endpos:  # the last text can be truncated
                builder.add_text(text)
                builder.end_element(name)  # XMP has no mixed content, so the end tag is optional
    return builder.properties


@dataclass(slots=True)
class _Element:
    """An open element.

    Attributes:
        name: The qualified name, as written.
        key: The key of the innermost enclosing property, or "" outside any property.
        namespaces: The canonical prefix of each declared prefix in scope.
        text_chunks: The character data so far.
    """

    name: str
    key: str
    namespaces: ChainMap[str, str]
    text_chunks: list[str] = field(default_factory=list)


class _PropertyBuilder:
    """Collects XMP properties from a stream of XML events."""

    def __init__(self) -> None:
        self.properties: dict[str, list[str]] = {}
        self._open_elements = [_Element("", "", ChainMap())]

    def start_element(self, name: str, attributes: dict[str, str]) -> None:
        if len(self._open_elements) > _MAX_NESTING_DEPTH:
            raise RecursionError
        parent = self._open_elements[-1]
        declarations = {
            attribute_name.partition(":")[2]: _get_canonical_prefix(uri)
            for attribute_name, uri in attributes.items()
            if attribute_name.startswith("xmlns")
        }
        namespaces = parent.namespaces
        if declarations:
            namespaces = namespaces.new_child(declarations)
        key = _build_key(parent.key, name, namespaces)
        self._open_elements.append(_Element(name, key, namespaces))
        for attribute_name, value in attributes.items():
            if not attribute_name.startswith("xml"):
                attribute_key = _build_key(key, attribute_name, namespaces)
                if attribute_key != key:
                    self._add_value(attribute_key, value)

    def add_text(self, text: str) -> None:
        self._open_elements[-1].text_chunks.append(text)

    def end_element(self, name: str) -> None:
        """Close the innermost open element called `name`, if any, and its unclosed children."""
        for index in range(len(self._open_elements) - 1, 0, -1):
            element = self._open_elements[index]
            if element.name == name:
                self._add_value(element.key, "".join(element.text_chunks))
                del self._open_elements[index:]
                return

    def _add_value(self, key: str, text: str) -> None:
        value = text.replace("\0", "").strip()
        if key and value:
            self.properties.setdefault(key, []).append(value)


def _build_key(parent_key: str, name: str, namespaces: ChainMap[str, str]) -> str:
    """Return the key of the element or attribute `name`. RDF's own names add nothing to a key."""
    prefix, _, local_name = name.rpartition(":")
    namespace = namespaces.get(prefix) or _CONVENTIONAL_PREFIXES.get(prefix, prefix.lower())
    if namespace == "rdf" or prefix == "rdf":
        return parent_key
    # The slice bounds the memory that the members of a struct with a very long name can take.
    return f"{parent_key[:200]}/{local_name}" if parent_key else f"{namespace}:{local_name}"


@lru_cache(maxsize=64)
def _get_canonical_prefix(uri: str) -> str:
    for prefix, pattern in _NAMESPACE_PATTERNS.items():
        if re.search(pattern, uri[:200], re.IGNORECASE):
            return prefix
    return _UNKNOWN_PREFIX
