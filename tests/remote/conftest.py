import pytest

from tests.support.hub import Hub


@pytest.fixture
def hub(tmp_path_factory):
    with Hub(tmp_path_factory.mktemp("home")) as stand_in:
        yield stand_in
