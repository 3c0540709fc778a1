import signal

import pytest
from support import stop_monitor


@pytest.fixture(scope="session", autouse=True)
def session_home(tmp_path_factory):
    """One on-demand monitor serves the tests that need none of their own."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STREAMDIAG_HOME", str(home))
        patch.delenv("STREAMDIAG_MONITOR", raising=False)
        yield home
    stop_monitor(home)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty home, for a test that needs its own monitor."""
    folder = tmp_path / "home"
    monkeypatch.setenv("STREAMDIAG_HOME", str(folder))
    yield folder
    stop_monitor(folder)


def pytest_configure():
    # A shell ignores Ctrl-C in its background jobs, and the tests that send it would never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)
