import os

from tassel_edge.io.manifest import MANIFEST_NAME, ManifestEntry, append_entries, read_entries


def test_entries_round_trip_with_any_file_name(tmp_path):
    entries = [ManifestEntry(os.fsdecode(b'\xe9\n"a.jpg'), "0" * 64), ManifestEntry("b/c.jpg")]

    append_entries(tmp_path, entries)

    assert read_entries(tmp_path) == entries
    assert (tmp_path / MANIFEST_NAME).read_text().endswith('{"path": "b/c.jpg", "sha256": null}\n')


def test_truncated_line_does_not_corrupt_next_entry(tmp_path):
    (tmp_path / MANIFEST_NAME).write_text('plots.csv\n{"path": "a.csv", "sha2')

    append_entries(tmp_path, [ManifestEntry("a.csv", "1")])

    assert read_entries(tmp_path)[::2] == [ManifestEntry("plots.csv"), ManifestEntry("a.csv", "1")]
