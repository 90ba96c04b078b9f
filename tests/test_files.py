"""After a power cut, a folder has the names that it had when it was last synced."""

import errno
import os
import stat

import pytest

from mobistream import Identity
from mobistream.config import Home
from mobistream.ids import Contact


class Disk:
    """Remembers what each file and folder held when it was synced, by inode."""

    def __init__(self):
        self.synced = {}

    def fsync(self, descriptor):
        status = os.fstat(descriptor)
        if stat.S_ISDIR(status.st_mode):
            held = {
                name: os.lstat(name, dir_fd=descriptor).st_ino for name in os.listdir(descriptor)
            }
        else:
            held = os.pread(descriptor, status.st_size, 0)
        self.synced[status.st_ino] = held

    def after_power_cut(self, root, path):
        held = self.synced.get(root.stat().st_ino, {})
        for name in path.relative_to(root).parts:
            held = self.synced.get(held.get(name), {})
        return held or None


@pytest.fixture
def disk(monkeypatch, tmp_path):
    disk, real, root = Disk(), os.fsync, tmp_path.stat().st_ino

    def fsync(descriptor):
        # Folders above the test's own are in use by others.
        above = {folder.stat().st_ino for folder in tmp_path.parents} - {root}
        (real if os.fstat(descriptor).st_ino in above else disk.fsync)(descriptor)

    monkeypatch.setenv("MOBISTREAM_HOME", str(tmp_path / "new" / "also new"))
    monkeypatch.setattr(os, "fsync", fsync)
    return disk


def test_a_new_id_outlasts_a_power_cut_though_its_folders_are_new_too(disk, tmp_path):
    Home().identity()
    path = Home().identity_file
    assert disk.after_power_cut(tmp_path, path) == path.read_bytes()
    assert list(disk.synced[path.parent.stat().st_ino]) == ["identity"]


def test_adding_and_removing_a_peer_outlast_a_power_cut(disk, tmp_path):
    home = Home()
    home.add_peer("laptop", Contact(Identity.generate().id))
    assert b"laptop" in disk.after_power_cut(tmp_path, home.config_file)
    home.remove_peer("laptop")
    assert disk.after_power_cut(tmp_path, home.config_file) == b"version 1\n"


def fail_on_folders(monkeypatch, code):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)


def test_a_file_system_that_cannot_sync_folders_is_still_used(monkeypatch):
    fail_on_folders(monkeypatch, errno.EINVAL)
    assert Home().identity().id == Home().identity().id


def test_a_failing_disk_is_not_taken_for_success(monkeypatch):
    fail_on_folders(monkeypatch, errno.EIO)
    with pytest.raises(OSError, match="Input/output error") as caught:
        Home().add_peer("laptop", Contact(Identity.generate().id))
    assert caught.value.filename == str(Home().path.resolve())
