"""The address at which workers on other machines reach the driver."""

import ipaddress
import socket
from collections.abc import Iterable, Sequence
from itertools import filterfalse

import psutil

from cerebro.checks import listed
from cerebro.errors import ConfigError

LOOPBACK = "127.0.0.1"


def find_interface_address(nics: str | Sequence[str]) -> str:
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


def is_own(host: str) -> bool:
    """Whether a name or an address is one of this machine's."""
    own = {each.address for addresses in psutil.net_if_addrs().values() for each in addresses}
    try:
        address = socket.getaddrinfo(host, None)[0][4][0]
    except OSError:
        return False
    return address in own or ipaddress.ip_address(address).is_loopback


def find_route_address(hosts: Iterable[str]) -> str:
    """The local address on the route to the first remote host; loopback if none is remote."""
    for host in filterfalse(is_own, hosts):
        try:
            family, kind, _, _, peer = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as route:
                route.connect(peer)  # for UDP this only consults the routing table
                return str(route.getsockname()[0])
        except OSError as error:
            raise ConfigError(
                f"The driver has no route to the cluster at {host}: {error}. Give the backend's "
                "nics an interface that workers can reach."
            ) from error
    return LOOPBACK
