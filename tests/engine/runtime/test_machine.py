import pytest

from shardlab.engine.runtime.machine import _left_to_container


@pytest.mark.parametrize(("limit", "left"), [("1000\n", [700]), ("max\n", []), (None, [])])
def test_a_containers_limit_counts_without_its_cached_files(tmp_path, limit, left):
    if limit:
        (tmp_path / "memory.max").write_text(limit)
        (tmp_path / "memory.stat").write_text("anon 300\nfile 600\n")
    assert _left_to_container(tmp_path) == left
