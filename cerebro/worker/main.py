"""A worker's entry point: connect to the driver, take a device, and serve until the driver goes."""

import ctypes
import faulthandler
import gc
import math
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import cerebro
from cerebro.comm.channel import Channel
from cerebro.comm.messages import Grant, Heartbeat, Hello, Ready, Ticket
from cerebro.errors import ConfigError
from cerebro.usercode.tracebacks import current_stacks
from cerebro.worker import cgroups, devices, gpus
from cerebro.worker.imports import quick_imports
from cerebro.worker.messages import FromParameterServer, Prefetch, RunGroup, ShowStack, Stack
from cerebro.worker.relay import relay_output
from cerebro.worker.resources import Resources

_PR_SET_PDEATHSIG = 1


def main(ticket: dict[str, Any], parent: int) -> None:
    _die_with(parent)
    faulthandler.enable()
    _work(Ticket(grant=Grant(**ticket.pop("grant")), **ticket))


def _work(ticket: Ticket) -> None:
    channel, inherited = _connect(ticket), dict(os.environ)
    gpu, is_asked_for = gpus.claim(ticket.grant.gpus), gpus.is_asked_for(ticket.grant.gpus)
    channel.send(
        Hello(
            ticket.launch,
            cerebro.__version__,
            socket.gethostname(),
            os.getpid(),
            devices.visible_cores(),
            cgroups.cpu_quota(),
            gpu.name if gpu else None,
            ticket.grant,
        )
    )
    cards = gpus.visible_gpus() if gpu else ()
    workers_on_gpu = math.ceil(ticket.grant.workers / (len(cards) or 1))
    resources = Resources(ticket.grant, channel.receive(), gpu, workers_on_gpu)
    devices.occupy(resources.assignment)
    inbox: SimpleQueue[Any] = SimpleQueue()
    from_server: SimpleQueue[FromParameterServer] = SimpleQueue()  # read in the middle of a hop

    def deliver() -> None:
        message = channel.receive()
        if isinstance(message, ShowStack):
            channel.send(Stack(message.worker, current_stacks()))
        elif isinstance(message, Prefetch):  # none comes before it is ready
            service.prefetch(message)
        elif isinstance(message, FromParameterServer):
            from_server.put(message)
        else:
            while isinstance(message, RunGroup) and not from_server.empty():
                from_server.get()  # left over from an epoch that broke off
            inbox.put(message)

    _in_background(deliver)

    with quick_imports():
        from cerebro.training import frameworks  # not before pinning, since it loads NumPy
        from cerebro.worker.service import Service

        try:
            frameworks.adopt(ticket.frameworks)
        except ConfigError as error:
            sys.exit(str(error))
        for name in ticket.frameworks:
            frameworks.named(name).load()
        gc.freeze()
    found = (frameworks.named(name).find_gpu_fault() for name in ticket.frameworks)
    fault = next(filter(None, found), None) if gpu else None
    _clear_log()
    if fault and is_asked_for:
        sys.exit(
            f"The worker was given {resources.assignment.device}, but {fault} To train on CPUs, "
            "ask Spark for no GPU, and set CUDA_VISIBLE_DEVICES to nothing."
        )
    if fault:
        resources = resources.without_gpu(fault)
    service = Service(channel.send, from_server, resources, inherited)
    channel.send(Ready(resources.assignment.device))
    relay_output(channel.send)

    def beat() -> None:
        time.sleep(ticket.heartbeat_timeout / 6)
        channel.send(Heartbeat())

    _in_background(beat)

    def serve() -> None:
        if reply := service.handle(inbox.get()):
            channel.send(reply)

    with frameworks.loaded(ticket.frameworks):
        _repeat(serve)


def _connect(ticket: Ticket) -> Channel:
    try:
        connection = socket.create_connection((ticket.host, ticket.port), timeout=30)
    except OSError as error:
        sys.exit(
            f"The worker cannot reach the driver at {ticket.host}:{ticket.port}: {error}. Set "
            "the backend's nics, or spark.driver.host, to an address that workers can reach."
        )
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # a driver's machine can vanish without a word
        timeout_ms = int(max(4 * ticket.heartbeat_timeout, 120) * 1000)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)
    return Channel(connection, bytes.fromhex(ticket.secret), is_driver=False)


def _in_background(step: Callable[[], None]) -> None:
    threading.Thread(target=_repeat, args=(step,), daemon=True).start()


def _repeat(step: Callable[[], None]) -> None:
    """Repeat `step` until it fails, and then exit, even in the middle of a hop.

    Any thread may be the first to find the connection gone, and all must then exit alike.
    """
    try:
        while True:
            step()
    except OSError:
        os._exit(0)
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
        os._exit(1)


def _die_with(parent: int) -> None:
    """Have this process killed when its parent dies.

    Works even when this process is frozen, and so cannot see its connection close.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)


def _clear_log() -> None:
    """Empty the worker's log.

    Its tail explains a crash, and what a framework prints as it loads would only mislead.
    """
    os.ftruncate(2, 0)
    os.lseek(2, 0, os.SEEK_SET)
