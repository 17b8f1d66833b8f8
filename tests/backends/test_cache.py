import errno
import os
import signal
import stat
import subprocess
import sys
import tempfile

import pytest

from refluent.backends import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setenv("REFLUENT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def never():
    raise AssertionError("built again")


def start(script):
    """Another process that has this module, without the wait for PyTorch."""
    preamble = f"import os, sys; sys.path.insert(0, {os.path.dirname(cache.__file__)!r})\n"
    preamble += "from unittest import mock; sys.modules['refluent._torch_private'] = mock.Mock()\n"
    return subprocess.Popen([sys.executable, "-S", "-c", f"{preamble}import cache\n{script}"])


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME is Linux's")
@pytest.mark.parametrize(("setting", "parent"), [("", "~/.cache"), ("/elsewhere", "/elsewhere")])
def test_the_default_folder_is_never_the_working_one(monkeypatch, setting, parent):
    monkeypatch.delenv("REFLUENT_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", setting)
    assert str(cache.directory()) == os.path.expanduser(f"{parent}/refluent")


def test_builds_once_for_each_key():
    assert cache.cached(("a", "bc"), lambda: b"first") == b"first"
    assert cache.cached(("ab", "c"), lambda: b"second") == b"second"
    assert cache.cached(("a", "bc"), never) == b"first"


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_replaced(folder, damage):
    cache.cached(("key",), lambda: b"code")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.cached(("key",), lambda: b"again") == b"again"
    assert cache.cached(("key",), never) == b"again"


def test_is_private_and_distrusts_what_others_could_write(folder):
    cache.cached(("key",), lambda: b"code")
    (entry,) = folder.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, entry)] == [0o700, 0o600]
    entry.chmod(0o666)
    assert cache.cached(("key",), lambda: b"again") == b"again"


def test_a_folder_that_cannot_be_written_gives_way_to_a_temporary_one(tmp_path, monkeypatch):
    (tmp_path / "home").write_text("a file, which not even root can make a folder in")
    monkeypatch.setenv("REFLUENT_CACHE_DIR", str(tmp_path / "home" / "cache"))
    assert cache.cached(("key",), lambda: b"code") == b"code"
    assert cache.cached(("key",), never) == b"code"
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "home"))
    assert cache.cached(("key",), lambda: b"uncached") == b"uncached"


def test_concurrent_processes_only_see_whole_entries():
    script = """
for n in range(60):
    code = bytes([n]) * 100_000
    assert cache.cached((str(n),), lambda: code) == code
    if n % 20 == 0:
        cache.clear()
"""
    assert [process.wait() for process in [start(script) for _ in range(4)]] == [0] * 4


def test_a_kill_in_mid_write_leaves_no_entry(folder):
    killed = start("os.replace = lambda *_: os.kill(os.getpid(), 9)\ncache.cached(('k',), bytes)")
    assert killed.wait() == -signal.SIGKILL
    assert cache.usage().entries == 0
    assert cache.cached(("k",), lambda: b"code") == b"code"
    cache.clear()
    assert not list(folder.iterdir())


def test_usage_and_clear_leave_other_files_alone(folder):
    cache.cached(("key",), lambda: bytes(1000))
    (folder / "notes.txt").write_text("mine")
    assert cache.usage() == cache.DiskUsage(entries=1, bytes=1032)
    cache.clear()
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def store(key, size=992):
    """An entry of 1 KiB, with its checksum."""
    assert cache.cached((key,), lambda: bytes(size)) == bytes(size)


def is_stored(key):
    try:
        cache.cached((key,), never)
    except AssertionError:
        return False
    return True


def test_the_entries_used_longest_ago_are_evicted(folder, monkeypatch):
    monkeypatch.setenv("REFLUENT_CACHE_SIZE", "3K")
    for key in "abcade":
        store(key)
    (folder / "notes.txt").write_bytes(bytes(5000))
    store("larger than the whole cache", 4000)
    assert [key for key in "abcde" if is_stored(key)] == ["a", "d", "e"]
    assert cache.usage() == cache.DiskUsage(entries=3, bytes=3072)
    monkeypatch.setenv("REFLUENT_CACHE_SIZE", "0")
    store("f")
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_a_large_cache_keeps_its_limit_with_few_listings(monkeypatch):
    monkeypatch.setattr(cache, "_MANY_ENTRIES", 10)
    monkeypatch.setenv("REFLUENT_CACHE_SIZE", "256K")
    listings, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listings.append(path) or scandir(path))
    for key in range(400):
        store(str(key))
    assert len(listings) < 150
    assert 240 <= cache.usage().entries <= 256


def test_concurrent_processes_evict_safely(monkeypatch):
    monkeypatch.setenv("REFLUENT_CACHE_SIZE", "50K")
    script = """
for n in [*range(40)] * 2:
    assert cache.cached((str(n),), lambda: bytes([n]) * 9000) == bytes([n]) * 9000
"""
    assert [process.wait() for process in [start(script) for _ in range(4)]] == [0] * 4
    assert 0 < cache.usage().bytes <= 50 * 1024


def test_what_a_killed_process_left_is_deleted_in_time(folder):
    folder.mkdir()
    old, recent = folder / "old.refluent-part", folder / "recent.refluent-part"
    old.touch()
    recent.touch()
    os.utime(old, (0, 0))
    store("key")
    assert (old.exists(), recent.exists()) == (False, True)


def test_the_limit_takes_units_and_refuses_nonsense(monkeypatch):
    for text, size in {"1000": 1000, "1.5k": 1536, "20 MB": 20 << 20, "2GiB": 2 << 30}.items():
        monkeypatch.setenv("REFLUENT_CACHE_SIZE", text)
        assert cache.limit() == size
    for text in ("-1", "large", "1X"):
        monkeypatch.setenv("REFLUENT_CACHE_SIZE", text)
        with pytest.raises(ValueError, match="REFLUENT_CACHE_SIZE"):
            store("key")


def test_a_full_disk_leaves_no_part_of_an_entry(folder, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    store("key")
    assert not list(folder.iterdir())
