import socket

import pytest

from slurmtune_trainer.training.distributed import _gloo_is_reachable


@pytest.mark.parametrize(
    ("host", "interface", "reachable"),
    [("127.0.1.1", None, False), ("127.0.1.1", "eth0", True), ("192.0.2.7", None, True)],
)
def test_gloo_is_left_out_where_other_nodes_could_not_reach_it(monkeypatch, host, interface, reachable):
    monkeypatch.setattr(socket, "gethostname", lambda: host)  # an address resolves to itself, with no lookup
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    if interface:
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", interface)
    assert _gloo_is_reachable() == reachable
