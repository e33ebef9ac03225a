import pytest

from tests.helpers import convert
from tests.sampling.worlds import PHOTOS, RIGS, VIDEOS, Worlds


@pytest.fixture(scope="session")
def videos(tmp_path_factory):
    return convert(Worlds(VIDEOS), tmp_path_factory.mktemp("videos"), shard_size="60KB")


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return convert(Worlds(PHOTOS), tmp_path_factory.mktemp("photos"), shard_size="60KB")


@pytest.fixture(scope="session")
def rigs(tmp_path_factory):
    return convert(Worlds(RIGS), tmp_path_factory.mktemp("rigs"), shard_size="60KB")
