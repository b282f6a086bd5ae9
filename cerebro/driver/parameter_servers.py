"""Passing messages between the workers of a data-parallel epoch and its parameter server."""

from dataclasses import dataclass, field

from cerebro.backend.pool import Link
from cerebro.events import Share
from cerebro.parallel.parameter_server import ParameterServer
from cerebro.parallel.protocol import Done
from cerebro.worker.messages import FromParameterServer, ToParameterServer


@dataclass
class _Team:
    """One data-parallel epoch's parameter server, and its workers."""

    server: ParameterServer
    links: dict[int, Link] = field(default_factory=dict)  # by rank


class ParameterServers:
    """The parameter server of each data-parallel epoch that is under way."""

    def __init__(self) -> None:
        self._teams: dict[str, _Team] = {}

    def enlist(self, share: Share, link: Link) -> None:
        """Add a worker to its share's team. The first one starts the team's server."""
        team = self._teams.setdefault(share.team, _Team(ParameterServer(share.size)))
        team.links[share.rank] = link

    def hear(self, message: ToParameterServer) -> None:
        if team := self._teams.get(message.team):
            for rank, reply in team.server.hear(message.rank, message.content).items():
                team.links[rank].send(FromParameterServer(reply))
            if team.server.finished:
                del self._teams[message.team]
            elif message.rank and isinstance(message.content, Done):
                del team.links[message.rank]  # what becomes of it now is no harm to the rest

    def disband(self, member: Link) -> None:
        """Break up the team, if any, that this worker is in, and tell its members."""
        for name in [name for name, team in self._teams.items() if member in team.links.values()]:
            for link in self._teams.pop(name).links.values():
                link.send(FromParameterServer())
