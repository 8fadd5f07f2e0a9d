import os
import uuid

import pytest

from ..cluster.ranks import missing
from ..streaming import s3 as seaweedfs
from .jobs import Spot
from .proxy import Proxy


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    if not (seaweedfs.is_offline() and seaweedfs.is_installed()):
        missing("needs SeaweedFS and a network of its own: run make spot")
    os.environ.update(seaweedfs.VARIABLES, HF_HUB_OFFLINE="1", HF_PRETRAIN_LEASE_SECONDS="1.5")
    server = seaweedfs.Server(tmp_path_factory.mktemp("s3"))
    yield server
    server.stop()


@pytest.fixture
def proxy(s3):
    with Proxy(seaweedfs.ENDPOINT) as proxy:
        yield proxy


@pytest.fixture
def new_spot(s3, proxy, text_file, tmp_path):
    """Makes the machines and the remote of one run."""
    made = []

    def make(*arguments, **named):
        made.append(Spot(s3.fs, proxy, text_file, tmp_path / uuid.uuid4().hex[:8], *arguments, **named))
        return made[-1]

    yield make
    for spot in made:
        spot.close()


@pytest.fixture(scope="session")
def left_alone(s3, text_file, tmp_path_factory):
    """The final weights of a spot's run, from one with a shared disk, no remote and blocking saves."""
    known = {}

    def weights(spot):
        key = spot.recipe, spot.backend, spot.ranks, spot.steps, spot.training
        if key not in known:
            known[key] = spot.run_undisturbed(tmp_path_factory.mktemp("left-alone"))
        return known[key]

    return weights
