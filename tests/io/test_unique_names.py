import itertools

from tassel_edge.io.unique_names import UniqueNameAllocator, generate_numbered_stems


def test_numbered_stems_count_from_two():
    assert list(itertools.islice(generate_numbered_stems("a"), 3)) == ["a", "a-2", "a-3"]


def test_long_stem_is_truncated_at_character_boundary():
    assert next(generate_numbered_stems("玉" * 100)) == "玉" * 66  # 3 bytes per character


def test_allocator_ignores_case_and_skips_reserved_stems():
    allocator = UniqueNameAllocator(["DJI-2"])

    stems = [allocator.allocate_stem(stem) for stem in ("dji", "DJI", "other")]

    assert stems == ["dji", "DJI-3", "other"]


def test_allocator_inserts_counter_before_suffix():
    allocator = UniqueNameAllocator()

    assert [allocator.allocate_stem("a", ".boxes") for _ in range(2)] == ["a.boxes", "a-2.boxes"]
