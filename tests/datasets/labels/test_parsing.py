"""Syntax errors and resource limits of the label file readers."""

import pytest
from PIL import Image

from support import run_python, write_sparse_file
from tassel_edge import DatasetError
from tassel_edge.datasets.labels import read_dataset
from tassel_edge.datasets.labels.parsing import read_yaml

# Prints the error for each path, with 50 MB of address space in addition to the imports.
READ_WITH_MEMORY_LIMIT = """
import pathlib, resource, sys
from tassel_edge import DatasetError
from tassel_edge.datasets.labels import read_dataset

page_count = int(open("/proc/self/statm").read().split()[0])
limit_bytes = page_count * resource.getpagesize() + 50_000_000
resource.setrlimit(resource.RLIMIT_AS, (limit_bytes, limit_bytes))
for path in map(pathlib.Path, sys.argv[1:]):
    try:
        read_dataset(path.parent if path.suffix == ".txt" else path, "val")
    except DatasetError as error:
        print(error)
"""


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("épi:\n\t0: a", r"line 2: invalid YAML at '\\t0: a'"),
        ("épi: a: b", "line 1: invalid YAML at ': b'"),
        ("names: [a", "invalid YAML: did not find"),
    ],
)
def test_read_yaml_quotes_syntax_error_location(tmp_path, text, expected_message):
    (tmp_path / "data.yaml").write_text(text, encoding="utf-8")

    with pytest.raises(DatasetError, match=expected_message):
        read_yaml(tmp_path / "data.yaml")


def test_read_dataset_rejects_oversized_files_within_memory_limit(tmp_path):
    entities = "".join(f'<!ENTITY e{n} "{f"&e{n - 1};" * 10}">' for n in range(1, 12))
    aliases = "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 10}]\n" for n in range(1, 12))
    # The file content, or the size of a sparse file in MB; and a substring of the error message.
    cases = {
        "large.json": (300, "256 MB"),
        "large.xml": (300, "256 MB"),
        "large.csv": (60, "50 MB"),
        "a.txt": (60, "50 MB"),
        "large.yaml": (1, "0.25 MB"),
        "deep.json": ("[" * 10**6, "nested too deeply"),
        "deep.xml": ("<a>" * 10**6, "nested too deeply"),
        "deep.yaml": ("names: " + "[" * 10**5, " nest"),  # libyaml can raise its own error first
        "33-lists.yaml": ("[" * 33 + "]" * 33, "nested too deeply"),
        "33-maps.yaml": ("".join(" " * n + "a:\n" for n in range(33)), "nested too deeply"),
        "expansion.xml": (
            f'<!DOCTYPE a [<!ENTITY e0 "ha">{entities}]><a>&e11;</a>',
            "entity declarations",
        ),
        "expansion.yaml": (f"a0: &a0 [ha]\n{aliases}train: *a11", "list of strings"),
        "long.csv": ("1\n" * 3_000_000, "lines"),
        "wide.csv": (",".join(f"c{n}" for n in range(9999)) + "\n1" * 9999, "cells"),
    }
    for file_name, (content, _) in cases.items():
        directory = tmp_path / file_name
        directory.mkdir()
        Image.new("L", (8, 8)).save(directory / "a.jpg")
        if isinstance(content, str):
            (directory / file_name).write_text(content)
        else:
            write_sparse_file(directory / file_name, content * 10**6)

    result = run_python(READ_WITH_MEMORY_LIMIT, *(tmp_path / name / name for name in cases))

    assert result.stderr == ""
    messages = result.stdout.splitlines()
    for (file_name, (_, expected_text)), message in zip(cases.items(), messages, strict=True):
        assert file_name in message
        assert expected_text in message


def test_read_dataset_rejects_json_nested_beyond_str_recursion_limit(tmp_path):
    nested_id = '{"a":' * 45_000 + "1" + "}" * 45_000
    Image.new("L", (8, 8)).save(tmp_path / "a.jpg")
    images = f'"images": [{{"id": {nested_id}, "file_name": "a.jpg"}}]'
    (tmp_path / "a.json").write_text(f'{{{images}, "annotations": [], "categories": []}}')

    with pytest.raises(DatasetError, match=r"a\.json"):
        read_dataset(tmp_path / "a.json", "val")
