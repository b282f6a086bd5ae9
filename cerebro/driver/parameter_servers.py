"""Passing messages between the workers of a data-parallel epoch and its centre."""

from dataclasses import dataclass, field

from cerebro.backend.pool import Link
from cerebro.events import Share
from cerebro.parallel.parameter_server import ParameterServer
from cerebro.parallel.protocol import Done
from cerebro.worker.messages import FromParameterServer, ToParameterServer


@dataclass
class _Team:
    centre: ParameterServer
    links: dict[int, Link] = field(default_factory=dict)  # by rank


class ParameterServers:
    def __init__(self) -> None:
        self._parameter_servers: dict[str, _Team] = {}

    def enlist(self, share: Share, link: Link) -> None:
        team = self._parameter_servers.setdefault(share.team, _Team(ParameterServer(share.size)))
        team.links[share.rank] = link

    def hear(self, message: ToParameterServer) -> None:
        if team := self._parameter_servers.get(message.team):
            for rank, reply in team.centre.hear(message.rank, message.content).items():
                team.links[rank].send(FromParameterServer(message.team, reply))
            if team.centre.finished:
                del self._parameter_servers[message.team]
            elif message.rank and isinstance(message.content, Done):
                del team.links[message.rank]  # what becomes of it now is no harm to the rest

    def disband(self, member: Link) -> None:
        """The team, if any, that this worker is in."""
        for name in [
            name for name, team in self._parameter_servers.items() if member in team.links.values()
        ]:
            for link in self._parameter_servers.pop(name).links.values():
                link.send(FromParameterServer(name))
