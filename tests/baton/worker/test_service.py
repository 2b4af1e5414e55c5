import weakref

from baton.worker.service import IDLE_CHANNEL_SECONDS, Dialer
from baton_proto import rpc
from baton_proto.v1.worker_pb2 import Peer


class Channel:
    """Lives for as long as a stub has one of its methods."""

    def stream_stream(self, *_, **__):
        return lambda: self


def test_a_channel_is_kept_while_it_is_used_and_dropped_once_its_peer_is_long_gone(monkeypatch):
    now, opened, alive = 0.0, [], weakref.WeakValueDictionary()

    def channel(address):
        opened.append(address)
        return alive.setdefault(address, Channel())

    monkeypatch.setattr(rpc, "channel", channel)
    dial = Dialer("secret", lambda: now)
    dial(Peer(id="gone", address="127.0.0.1:1"))
    for _ in range(4):
        dial(Peer(id="busy", address="127.0.0.1:2"))
        now += 0.6 * IDLE_CHANNEL_SECONDS
    assert opened == ["127.0.0.1:1", "127.0.0.1:2"]
    assert list(alive) == ["127.0.0.1:2"]
