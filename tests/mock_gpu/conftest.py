import socket
from unittest import mock

import pytest
import torch


@pytest.fixture
def always_compiled(monkeypatch):
    """A training call that no graph covers fails, where it would run eagerly."""
    stance = torch.compiler.set_stance
    monkeypatch.setattr(torch.compiler, "set_stance", lambda name: stance(name.replace("eager_on", "fail_on")))


@pytest.fixture
def no_network():
    with mock.patch.object(socket.socket, "connect", side_effect=OSError("There is no network.")) as connect:
        yield
    connect.assert_not_called()
