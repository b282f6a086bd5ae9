"""Passing messages between the workers of a data-parallel epoch and its centre."""

from dataclasses import dataclass, field

from cerebro.backend.pool import Link
from cerebro.events import Share
from cerebro.parallel.centre import Centre
from cerebro.parallel.protocol import Done
from cerebro.worker.messages import FromCentre, ToCentre


@dataclass
class _Team:
    centre: Centre
    links: dict[int, Link] = field(default_factory=dict)  # by rank


class Teams:
    def __init__(self) -> None:
        self._teams: dict[str, _Team] = {}

    def enlist(self, share: Share, link: Link) -> None:
        team = self._teams.setdefault(share.team, _Team(Centre(share.size)))
        team.links[share.rank] = link

    def hear(self, message: ToCentre) -> None:
        if team := self._teams.get(message.team):
            for rank, reply in team.centre.hear(message.rank, message.content).items():
                team.links[rank].send(FromCentre(message.team, reply))
            if team.centre.finished:
                del self._teams[message.team]
            elif message.rank and isinstance(message.content, Done):
                del team.links[message.rank]  # what becomes of it now is no harm to the rest

    def disband(self, member: Link) -> None:
        """The team, if any, that this worker is in."""
        for name in [name for name, team in self._teams.items() if member in team.links.values()]:
            for link in self._teams.pop(name).links.values():
                link.send(FromCentre(name))
