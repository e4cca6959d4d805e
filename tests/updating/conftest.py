import pytest


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    """A publisher would listen on the machine's own address."""
    monkeypatch.setenv("WEIGHTLIFT_IFNAME", "lo")
