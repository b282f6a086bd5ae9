import pickle
import socket
import struct
from contextlib import closing, suppress

import pytest

from cerebro.backend.gate import Gate
from cerebro.backend.pool import Link
from cerebro.events import Place
from cerebro.worker.channel import Channel
from cerebro.worker.messages import Hello


@pytest.fixture
def gate():
    with closing(Gate("127.0.0.1")) as gate:
        yield gate


def dial(gate):
    return socket.create_connection(("127.0.0.1", gate.port), timeout=20)


def join(gate, launch):
    channel = Channel(dial(gate), gate.secret, is_driver=False)
    channel.send(Hello(launch, "", "host", 1, (), (), ()))
    return channel


def test_a_peer_without_the_secret_is_refused(gate):
    with pytest.raises(ConnectionError):
        Channel(dial(gate), b"wrong", is_driver=False)


def test_nothing_is_unpickled_before_the_secret(gate, tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    content = pickle.dumps(Marker())
    for preamble in (b"", bytes(64)):
        with dial(gate) as connection, suppress(ConnectionResetError):
            connection.sendall(preamble + struct.pack("!Q", len(content)) + content)
            while connection.recv(64):
                pass
    assert not (tmp_path / "unpickled").exists()


def test_silent_connections_and_garbage_do_not_stall_a_worker(gate):
    strangers = [dial(gate) for _ in range(20)]
    strangers[0].sendall(b"GET / HTTP/1.1\r\n")
    launch, arrivals = gate.expect()
    with closing(join(gate, launch)):
        channel, hello = arrivals.get(timeout=60)
    assert hello.launch == launch
    for stranger in strangers:  # all are still waiting, so none was waited out
        assert len(stranger.recv(64)) == 32
        stranger.setblocking(False)
        with stranger, pytest.raises(BlockingIOError):
            stranger.recv(1)
    channel.close()


def test_a_ticket_admits_one_worker(gate):
    launch, arrivals = gate.expect()
    with closing(join(gate, launch)), closing(arrivals.get(timeout=60)[0]):
        second = join(gate, launch)
        with closing(second), pytest.raises(ConnectionError):
            second.receive(60)


def test_a_message_that_cannot_be_sent_ends_the_link_at_both_ends(gate):
    launch, arrivals = gate.expect()
    with closing(join(gate, launch)) as worker, closing(arrivals.get(timeout=60)[0]) as channel:
        link = Link(channel, Place(0))
        link.send(n for n in range(3))
        for end in (worker, channel):
            with pytest.raises(ConnectionError):
                end.receive(60)
    assert "cannot pickle 'generator'" in link.failure
