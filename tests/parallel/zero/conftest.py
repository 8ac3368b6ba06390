import os
import shutil
import subprocess

import pytest


@pytest.fixture
def small_disk(tmp_path):
    """Mounts an ext4 image of the given size."""
    image, folder = tmp_path / "image", tmp_path / "disk"
    folder.mkdir()

    def mount(size):
        steps = (
            ["truncate", "-s", size, image],
            ["mkfs.ext4", "-q", "-m0", image],
            ["mount", "-o", "loop", image, folder],
        )
        if not all(shutil.which(step[0]) and subprocess.run(step).returncode == 0 for step in steps):
            pytest.skip("cannot mount a disk image")
        return folder

    yield mount
    if os.path.ismount(folder):
        subprocess.run(["umount", "--lazy", folder], check=True)
