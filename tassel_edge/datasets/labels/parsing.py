"""Size-limited text, JSON, YAML and XML readers, and the value parsers that the formats share."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import yaml

from tassel_edge.errors import DatasetError
from tassel_edge.io.files import read_bytes, read_text

_MAX_DOCUMENT_MB = 256  # more than a million boxes
_MAX_YAML_MB = 0.25  # ten thousand class names
_MAX_NESTING_DEPTH = 32  # for XML and YAML
_MAX_REASON_LENGTH = 200
_LINE_ATTRIBUTE = "{line}"  # stores the line number of an XML element; not a valid XML name


class SourceLocation(NamedTuple):
    """A position in a label file, for error messages.

    Attributes:
        path: The label file.
        line: The 1-based line number, if known.
        entry: The record in a format without line numbers, such as "annotation 3".
    """

    path: Path
    line: int | None = None
    entry: str | None = None

    @classmethod
    def from_xml_element(cls, path: Path, element: Element) -> "SourceLocation":
        """Return the location of an element of the tree that `read_xml(path)` returned."""
        return cls(path, int(element.attrib[_LINE_ATTRIBUTE]))

    def create_error(self, reason: str) -> DatasetError:
        """Return a `DatasetError` at this location."""
        if self.entry is not None:
            reason = f"{self.entry}: {reason}"
        return DatasetError(reason, path=self.path, line=self.line)


@contextmanager
def wrap_parse_errors(location: SourceLocation) -> Iterator[None]:
    """Convert the exceptions from accessing a malformed document to a `DatasetError`."""
    try:
        yield
    except KeyError as error:
        raise location.create_error(f"`{error.args[0]}` is missing.") from error
    except (TypeError, AttributeError, IndexError) as error:
        raise location.create_error(f"a value has the wrong type ({error}).") from error
    except (ValueError, OverflowError) as error:
        raise location.create_error(f"{str(error)[:_MAX_REASON_LENGTH]}.") from error
    except RecursionError:  # `json.loads` accepts deeper nesting than `str` does
        raise location.create_error("a value is nested too deeply.") from None


def parse_number(value: Any) -> float:
    """Return `value` as a finite float. Some tools write strings, even with a decimal comma."""
    if not isinstance(value, str | int | float):
        raise ValueError(f"expected a number, got {type(value).__name__}")
    number = float(value.replace(",", ".") if isinstance(value, str) else value)
    if not math.isfinite(number):
        raise ValueError(f"expected a finite number, got {number}")
    return number


def parse_class_name(value: Any) -> str:
    """Return `value` as a non-empty class name with normalized whitespace."""
    if not isinstance(value, str | int) or not str(value).strip():
        raise ValueError("the class name must be a non-empty string")
    return " ".join(str(value).split())


def parse_image_size(width: Any, height: Any) -> tuple[float, float] | None:
    """Return (width, height), or None if the tool wrote zero or no value for an unknown size."""
    size_wh = parse_number(width or 0), parse_number(height or 0)
    return size_wh if min(size_wh) >= 1 else None


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Return the 1-based line number and the stripped text of each non-blank line."""
    lines = map(str.strip, read_text(path).split("\n"))
    return [(line_number, line) for line_number, line in enumerate(lines, 1) if line]


def read_json(path: Path) -> Any:
    """Return the parsed JSON document at `path`."""
    with _wrap_syntax_errors(path, "JSON"):
        return json.loads(read_bytes(path, _MAX_DOCUMENT_MB))


def read_yaml(path: Path) -> Any:
    """Return the parsed YAML document. Scalars stay strings, since `no` and `007` are class names.

    Aliases are shared references, so never format the result: its size can be exponential.
    """
    with _wrap_syntax_errors(path, "YAML"):
        text = read_text(path, _MAX_YAML_MB)
        try:
            _check_yaml_depth(text)
            return yaml.load(text, yaml.CBaseLoader)
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark
            if not mark:
                raise
            line = "".join(text.splitlines()[mark.line : mark.line + 1])
            excerpt = line[mark.column :][:20]
            context = f" at {excerpt!r}" if excerpt else ""
            raise DatasetError(
                f"invalid YAML{context}: {error.problem}.", path=path, line=mark.line + 1
            ) from error


def read_xml(path: Path) -> Element:
    """Return the root element of the XML document at `path`, with line numbers.

    This uses expat directly, because ElementTree records no line numbers and continues to parse
    after a handler raises an exception.
    """
    parser = expat.ParserCreate()
    builder = TreeBuilder()
    depth = 0

    def start_element(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth
        depth += 1
        if depth > _MAX_NESTING_DEPTH:
            raise RecursionError
        builder.start(tag, attributes | {_LINE_ATTRIBUTE: str(parser.CurrentLineNumber)})

    def end_element(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag)

    def reject_entity(*_: object) -> None:
        raise DatasetError(
            "XML entity declarations are not allowed in label files.",
            path=path,
            line=parser.CurrentLineNumber,
        )

    parser.StartElementHandler = start_element
    parser.EndElementHandler = end_element
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = reject_entity
    with _wrap_syntax_errors(path, "XML"):
        parser.Parse(read_bytes(path, _MAX_DOCUMENT_MB), True)
    return builder.close()


def _check_yaml_depth(text: str) -> None:
    """Raise `RecursionError` on deep nesting, which would overflow the stack of the C loader."""
    depth = 0
    for event in yaml.parse(text, yaml.CBaseLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > _MAX_NESTING_DEPTH:
            raise RecursionError


@contextmanager
def _wrap_syntax_errors(path: Path, format_name: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise DatasetError(f"the {format_name} is nested too deeply.", path=path) from None
    except MemoryError:
        raise DatasetError(f"out of memory while parsing {format_name}.", path=path) from None
    except (ValueError, LookupError, expat.ExpatError, yaml.YAMLError) as error:
        cause = " ".join(str(error).split())
        raise DatasetError(f"invalid {format_name}: {cause}", path=path) from error
