"""A search as it stood when it was started, and one run of it."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from cerebro.driver.claim import claim
from cerebro.driver.desk import Desk
from cerebro.driver.fingerprints import Fingerprint
from cerebro.driver.intake import FromStored, Intake
from cerebro.driver.interrupts import interruptible
from cerebro.driver.run import Request, run
from cerebro.events import Event
from cerebro.keras.blueprint import PackedCode, UserCode
from cerebro.scheduling.state import SearchState
from cerebro.storage.open_store import OpenStore
from cerebro.storage.search_folder import SearchFolder
from cerebro.tracking.listener import Listener
from cerebro.tracking.logger import Logger, Loggers
from cerebro.tracking.progress import Progress
from cerebro.tune.archive import Archive
from cerebro.tune.mirrors import couriers
from cerebro.tune.result import ModelSelectionResult
from cerebro.tune.trial import trial_of

OpenIntake = Callable[[Request], Intake]


@dataclass
class Launch:
    """`archive` is set once the store has a journal that is known to be this search's."""

    store: OpenStore
    name: str | None
    request: Request
    code: UserCode
    packed: PackedCode
    fingerprint: Fingerprint
    loggers: list[Logger]
    tensorboard: bool
    archive: Archive | None = None

    def run(
        self, open_intake: OpenIntake, verbose: int, desk: Desk | None = None
    ) -> ModelSelectionResult:
        request = self.request
        with interruptible(self.how_to_resume), ExitStack() as stack:
            progress = stack.enter_context(Progress(verbose))
            intake = stack.enter_context(closing(open_intake(request)))
            parts, older = (
                self.fingerprint.parts | intake.fingerprint(),
                intake.fingerprint_in_format_1,
            )
            fingerprint = replace(self.fingerprint, parts=parts, data_in_format_1=older)
            claimed = stack.enter_context(claim(self.store, self.name, fingerprint, request.limits))
            self.name = claimed.folder.name
            archive = self._archive(self.name)
            self.archive = archive if claimed.stored else self.archive
            loggers = Loggers(self.loggers, lambda state, number: trial_of(archive, state, number))
            mirrors = stack.enter_context(couriers(archive, self.loggers, self.tensorboard))
            listeners: list[Listener] = [self, progress, loggers, *mirrors]
            state = run(request, self.packed, intake, claimed, parts, listeners, desk)
            for courier in mirrors:
                courier.catch_up(state)
        result = ModelSelectionResult(archive, state)
        if state.ended:
            progress.conclude(state)
            loggers.call("on_search_end", result)
        return result

    def stored_rows(self, request: Request) -> Intake:
        """The way in for a search that has begun."""
        return FromStored(self.store, request.needs, request.backend._map)

    def hear(self, event: Event, state: SearchState) -> None:
        self.archive = self.archive or self._archive(state.name)

    def how_to_resume(self) -> str:
        which = f'Its progress is stored as "{self.name}"' if self.name else "It had not begun"
        return f"{which}, in {self.store.prefix_path}. Run it again to resume."

    def _archive(self, name: str) -> Archive:
        folder = SearchFolder(self.store, name)
        return Archive(folder, self.code.builder, self.code.space, self.request.backend)
