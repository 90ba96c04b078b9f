import pytest

from tests.reload.builds import Installation, install_builds


@pytest.fixture(scope="session")
def builds(tmp_path_factory):
    return install_builds(tmp_path_factory.mktemp("builds"))


@pytest.fixture
def installed(builds, tmp_path):
    return Installation(builds, tmp_path)
