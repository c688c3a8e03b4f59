"""JAX runs what it finds in the compilation cache, so nobody else may be able to write there."""

import os
import sys

import jax
import pytest

import gibbs_jax as gj
from gibbs_jax.host import private_folder

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes")


@pytest.mark.parametrize(
    ("place", "mode"),
    [
        ("a/cache", 0o777),
        ("a/cache", 0o1777),
        ("a/cache", 0o770),
        ("a", 0o777),
        ("a/cache/x", 0o666),
    ],
)
def test_a_folder_that_others_can_change_is_refused(tmp_path, place, mode):
    folder, before = private_folder(tmp_path / "a/cache"), jax.config.jax_compilation_cache_dir
    folder.chmod(0o755)
    (folder / "x").touch(0o644)
    (tmp_path / "link").symlink_to(folder)
    assert private_folder(tmp_path / "link") == folder
    (tmp_path / place).chmod(mode)
    with pytest.raises(PermissionError, match=f"Other users can write to .*{place},"):
        gj.use_compilation_cache(tmp_path / "link")
    assert jax.config.jax_compilation_cache_dir == before


def test_a_folder_of_another_users_is_refused(tmp_path, monkeypatch):
    if os.geteuid():
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    else:
        os.chown(tmp_path, 12345, -1)
    with pytest.raises(PermissionError):
        private_folder(tmp_path)


def test_a_new_folder_is_private_even_under_a_sticky_one_and_an_open_umask(tmp_path):
    tmp_path.chmod(0o1777)
    before = os.umask(0)
    try:
        folder = private_folder(tmp_path / "a" / "cache")
    finally:
        os.umask(before)
    assert [place.stat().st_mode & 0o777 for place in (folder, folder.parent)] == [0o700] * 2
