"""Tells on what kind of file system a folder lies."""

from pathlib import Path

import psutil

_IN_MEMORY = {"tmpfs", "ramfs"}
_ON_DISK = {"bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "xfs", "zfs"}


def is_in_memory(folder: Path) -> bool:
    return _file_system(folder) in _IN_MEMORY


def is_on_local_disk(folder: Path) -> bool:
    """A file system that is not known is taken for a network's, of which there are many more kinds."""
    return _file_system(folder) in _ON_DISK


def _file_system(folder: Path) -> str | None:
    folder = folder.resolve()
    mounts = [each for each in psutil.disk_partitions(all=True) if folder.is_relative_to(each.mountpoint)]
    return max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype if mounts else None
