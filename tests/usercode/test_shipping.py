import shutil
import subprocess
import sys
import threading

import pytest

from cerebro.errors import ConfigError
from cerebro.usercode.modules import is_library_file
from cerebro.usercode.shipping import pack, unpack


def test_own_modules_travel_by_value_even_when_imported_late(tmp_path):
    project = tmp_path / "project"
    (project / "nets").mkdir(parents=True)
    (project / "nets" / "sizes.py").write_text("WIDTH = 3")
    (project / "settings.py").write_text("DEPTH = 0")
    (project / "builders.py").write_text(
        "import settings\n"
        "def build():\n"
        "    from nets.sizes import WIDTH\n"
        "    return WIDTH, settings.DEPTH\n"
    )
    sender = (
        "import sys, builders, settings; from cerebro.usercode.shipping import pack; "
        "settings.DEPTH = 5; sys.stdout.buffer.write(pack(builders.build))"
    )
    packed = subprocess.check_output([sys.executable, "-c", sender], cwd=project)
    shutil.rmtree(project)
    receiver = (
        "import sys, cerebro.usercode.shipping as s; print(s.unpack(sys.stdin.buffer.read())())"
    )
    answer = subprocess.check_output([sys.executable, "-c", receiver], input=packed, cwd=tmp_path)
    assert answer.strip() == b"(3, 5)"


def test_copies_share_no_state():
    calls = []
    packed = pack(lambda: calls.append(1) or len(calls))
    assert [unpack(packed)(), unpack(packed)()] == [1, 1]


def test_what_cannot_be_pickled_is_refused_with_the_fix():
    lock = threading.Lock()
    with pytest.raises(ConfigError, match=r"lock.*inside the builder"):
        pack(lambda: lock)


def test_something_that_only_claims_to_be_a_module_does_no_harm(monkeypatch):
    class Library:
        __slots__ = ()
        __class__ = type(sys)

    monkeypatch.setitem(sys.modules, "native.lib", Library())
    assert unpack(pack(1)) == 1


def test_a_library_is_known_by_its_record_wherever_it_was_installed(tmp_path):
    (tmp_path / "library-1.0.dist-info").mkdir()
    (tmp_path / "library-1.0.dist-info/RECORD").write_text("library/a.py,,\nsingle.py,,\n")
    files = ["library/a.py", "single.py", "mine.py", "mine/library.py"]
    assert [is_library_file(str(tmp_path / file)) for file in files] == [True, True, False, False]
