import os

from canter.core.compile_cache import trim


def fill(folder):
    for name, read_at in (("stale", 1), ("fresh", 3), ("used", 2)):
        (file := folder / f"{name}-cache").write_bytes(bytes(100))
        os.utime(file, (read_at, 0))


def programs(folder):
    return {file.name for file in folder.glob("*-cache")}


def test_the_programs_that_were_read_last_are_kept_and_it_looks_once_a_day(tmp_path):
    fill(tmp_path)
    trim(tmp_path, 250)
    assert programs(tmp_path) == {"fresh-cache", "used-cache"}
    trim(tmp_path, 100)
    assert len(programs(tmp_path)) == 2
    os.utime(tmp_path / "trimmed", (0, 0))
    trim(tmp_path, 100)
    assert programs(tmp_path) == {"fresh-cache"}
