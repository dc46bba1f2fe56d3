"""Which tests are skipped when a library fails to import."""

import sys
from unittest import mock

import pytest

from libraries import need_libraries_of, replace_broken


@pytest.fixture(autouse=True)
def half_broken_library(tmp_path, monkeypatch):
    package = tmp_path / "halves"
    package.mkdir()
    (package / "__init__.py").write_text("")
    (package / "sound.py").write_text("import warnings; warnings.warn('old'); value = 3")
    (package / "broken.py").write_text("from jax import gone")
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules):
        replace_broken(["halves", "halves.sound", "halves.broken"])
        yield


def test_only_a_use_of_the_broken_module_skips():
    from halves import broken, sound

    assert sound.value == 3
    with pytest.raises(pytest.skip.Exception, match="halves.broken fails to import.*'gone'"):
        broken.Layer()


@pytest.mark.parametrize("line", ["import halves.broken as b", "from halves import sound, broken"])
def test_source_that_imports_the_broken_module_skips(line):
    with pytest.raises(pytest.skip.Exception, match="halves.broken"):
        need_libraries_of(f"import sys\n{line}")


def test_a_library_that_is_not_installed_is_an_error():
    with pytest.raises(ModuleNotFoundError, match="thirds is not installed"):
        replace_broken(["thirds"])
