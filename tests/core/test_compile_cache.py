import os
import time

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from canter.core.system.compile_cache import trim


def fill(folder):
    for name, read_at in (("stale", 1), ("fresh", 3), ("used", 2)):
        (file := folder / f"{name}-cache").write_bytes(bytes(100))
        # In the future, so that it stays: under Wine, looking at a file's times counts as a read.
        os.utime(file, (time.time() + 3600 * read_at, 0))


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


def test_an_entry_that_was_cut_short_is_replaced_without_a_warning(tmp_path, recwarn):
    def double():
        return jax.jit(lambda x: 2 * x)(np.ones(3)).tolist()

    usual = jax.config.values["jax_compilation_cache_dir"]
    try:
        compilation_cache.set_cache_dir(str(tmp_path))
        compilation_cache.reset_cache()
        double()
        [entry] = tmp_path.glob("*lambda*-cache")
        whole = entry.read_bytes()
        for length in (0, len(whole) // 2):
            entry.write_bytes(whole[:length])
            assert double() == [2, 2, 2]
            assert entry.stat().st_size > len(whole) // 2
    finally:
        compilation_cache.set_cache_dir(usual)
        compilation_cache.reset_cache()
    assert not recwarn.list
