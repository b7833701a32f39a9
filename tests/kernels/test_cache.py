import os
from concurrent.futures import ThreadPoolExecutor

from shardlab.kernels.cache import Cache, cache_key


def test_a_key_depends_on_where_its_parts_end():
    assert len({cache_key("ab", "c"), cache_key("a", "bc"), cache_key("a", "bc")}) == 2


def test_the_environment_names_the_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("SHARDLAB_CACHE_DIR", str(tmp_path / "new" / "folder"))
    Cache().put("key", b"code")
    assert Cache(tmp_path / "new" / "folder").get("key") == b"code"


def test_truncated_and_foreign_entries_are_misses(tmp_path):
    cache = Cache(tmp_path)
    cache.put("one", b"code" * 100)
    (entry,) = tmp_path.iterdir()
    entry.with_stem("other").write_bytes(entry.read_bytes())
    assert cache.get("other") is None
    for length in (399, 0):
        entry.write_bytes(entry.read_bytes()[:length])
        assert cache.get("one") is None


def test_a_folder_that_cannot_be_made_is_survived(tmp_path):
    (tmp_path / "file").touch()
    cache = Cache(tmp_path / "file" / "folder")
    cache.put("key", b"code")
    cache.trim()
    assert cache.get("key") is None


def test_trimming_keeps_what_was_used_last_and_spares_other_files(tmp_path):
    cache = Cache(tmp_path, limit_bytes=3 * 2**20)
    (tmp_path / "notes.txt").write_bytes(bytes(4 * 2**20))
    for age, key in enumerate("abcd"):
        cache.put(key, bytes(2**20))
        os.utime(next(tmp_path.glob(f"{key}.*")), (age, age))
    cache.get("a")
    cache.trim()
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["a", "d", "notes"]


def test_readers_never_see_half_an_entry(tmp_path):
    def write_and_read(number):
        Cache(tmp_path).put("key", bytes([number]) * 100_000)
        return Cache(tmp_path).get("key")

    with ThreadPoolExecutor(4) as pool:
        assert {(len(entry), len(set(entry))) for entry in pool.map(write_and_read, range(60))} == {
            (100_000, 1)
        }
    assert len(list(tmp_path.iterdir())) == 1
