"""The tests' folders mirror the package's."""

from pathlib import Path

import lightning_memopt


def test_each_package_has_a_folder_of_tests():
    source, tests = Path(lightning_memopt.__file__).parent, Path(__file__).parent
    packages = [path.parent.relative_to(source) for path in source.rglob("__init__.py")]
    assert len(packages) > 1 and [each for each in packages if not any((tests / each).glob("test_*.py"))] == []
