import pytest

from tassel_edge import SettingError
from tassel_edge.io.output_directory import OutputDirectory


def test_register_output_creates_directory_and_persists_manifest(tmp_path):
    directory = tmp_path / "new" / "output"
    assert OutputDirectory(directory).read_manifest() == set()

    path = OutputDirectory(directory).register_output("a.csv")

    assert path == directory / "a.csv"
    assert OutputDirectory(directory).read_manifest() == {path}


def test_find_outputs_returns_only_registered_matches(tmp_path):
    output = OutputDirectory(tmp_path)
    output.register_output("a.csv").touch()
    output.register_output("b.json").touch()
    (tmp_path / "user.csv").touch()

    assert output.find_outputs(["*.csv"]) == ["a.csv"]


def test_require_replaceable_rejects_unregistered_file(tmp_path):
    output = OutputDirectory(tmp_path)
    output.register_output("a.csv").touch()
    output.require_replaceable(["*.csv"])
    (tmp_path / "user.csv").touch()

    with pytest.raises(SettingError, match="did not write") as raised:
        output.require_replaceable(["*.csv"])

    assert raised.value.path == tmp_path / "user.csv"


@pytest.mark.parametrize("method", ["require_not_inputs", "require_replaceable"])
def test_output_directory_rejects_replacing_registered_input(tmp_path, method):
    output = OutputDirectory(tmp_path, inputs=[tmp_path / "subdirectory" / ".." / "a.csv"])
    output.register_output("a.csv").touch()
    getattr(output, method)(["b.csv"])

    with pytest.raises(SettingError, match="is an input"):
        getattr(output, method)(["a.csv"])


def test_require_header_rejects_added_column(tmp_path):
    output = OutputDirectory(tmp_path)
    output.require_header("a.csv", "x,y\n")
    (tmp_path / "a.csv").write_bytes(b"x,y\r\n1,2\r\n")
    output.require_header("a.csv", "x,y\n")
    (tmp_path / "a.csv").write_bytes(b"x,y,note\r\n")

    with pytest.raises(SettingError, match="edited"):
        output.require_header("a.csv", "x,y\n")


def test_require_empty_ignores_only_hidden_files(tmp_path):
    OutputDirectory(tmp_path / "missing").require_empty()
    (tmp_path / ".DS_Store").touch()
    OutputDirectory(tmp_path).require_empty()
    (tmp_path / "a.csv").touch()

    with pytest.raises(SettingError, match="not empty"):
        OutputDirectory(tmp_path).require_empty()
