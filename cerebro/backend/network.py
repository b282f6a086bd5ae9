"""The address at which workers on other machines reach the driver."""

import ipaddress
import socket
from collections.abc import Iterable, Sequence

import psutil

from cerebro.checks import listed
from cerebro.errors import ConfigError

LOOPBACK = "127.0.0.1"


def address_of(nics: str | Sequence[str]) -> str:
    """The IPv4 address of the first of these network interfaces that has one."""
    interfaces = psutil.net_if_addrs()
    for name in [nics] if isinstance(nics, str) else nics:
        for address in interfaces.get(name, ()):
            if address.family == socket.AF_INET:
                return str(address.address)
    raise ConfigError(
        f"nics is {nics!r}, but no such interface has an IPv4 address. This machine has "
        f"{listed(interfaces)}."
    )


def address_facing(hosts: Iterable[str]) -> str:
    """This machine's address on the route to the first remote host; loopback if none is remote."""
    own = {each.address for addresses in psutil.net_if_addrs().values() for each in addresses}
    for host in hosts:
        try:
            family, kind, _, _, peer = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
            if peer[0] in own or ipaddress.ip_address(peer[0]).is_loopback:
                continue
            with socket.socket(family, kind) as route:
                route.connect(peer)  # for UDP this only consults the routing table
                return str(route.getsockname()[0])
        except OSError as error:
            raise ConfigError(
                f"The driver has no route to the worker at {host}: {error}. Give the backend's "
                "nics an interface that workers can reach."
            ) from error
    return LOOPBACK
