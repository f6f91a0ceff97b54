import functools
import os

import pytest
from hypothesis import HealthCheck, settings

import torchckpt_compat as compat

from helpers import LOOPBACK, unpack
from ranks import Ranks

os.environ.update(LOOPBACK)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def default_patches():
    compat.uninstall()
    compat.install()


@pytest.fixture(scope="session")
def written_by(tmp_path_factory):
    """Maps a release to the folder of what it wrote. Tests must not change it."""
    folder = tmp_path_factory.mktemp("fixtures")
    return functools.cache(lambda version: unpack(f"torch-{version}", folder))


@pytest.fixture(scope="session")
def two_ranks(tmp_path_factory):
    ranks = Ranks(2, tmp_path_factory)
    yield ranks.run
    ranks.stop()
