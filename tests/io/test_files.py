import os

import pytest

from tassel_edge import DatasetError
from tassel_edge.io.files import read_text, write_atomically


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="requires named pipes")
def test_write_atomically_rejects_named_pipe(tmp_path):
    os.mkfifo(tmp_path / "a.jpg")

    with pytest.raises(OSError, match="not a regular file"), write_atomically(tmp_path / "a.jpg"):
        pass


def test_interrupted_write_preserves_file_and_deletes_temporary_file(tmp_path):
    path = tmp_path / ("a" * 251 + ".csv")
    path.write_text("old")

    def interrupt_write():
        with write_atomically(path) as temporary_path:
            temporary_path.write_text("partial")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupt_write()

    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_read_text_reports_line_of_invalid_utf8(tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes(b"a\nb\n\xe9")

    with pytest.raises(DatasetError, match="UTF-8") as raised:
        read_text(path)

    assert (raised.value.path, raised.value.line) == (path, 3)
