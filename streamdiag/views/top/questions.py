"""What each screen asks the monitor."""

from typing import NamedTuple

from streamdiag.client.observer import Observer
from streamdiag.model.events import Event
from streamdiag.model.status import ParameterDetail, ParameterTable, RunOverview, RunStatus, SortKey


class AllRuns(NamedTuple):
    def ask(self, observer: Observer) -> list[RunOverview]:
        return observer.runs()


class OneRun(NamedTuple):
    run: str
    events: int  # how many of the latest

    def ask(self, observer: Observer) -> tuple[RunStatus, list[Event]]:
        status = observer.status(self.run)
        first = max(status.event_count - self.events, 0)
        return status, list(observer.events(self.run, since=first)) if self.events else []


class Order(NamedTuple):
    sort: SortKey = "worst"
    reverse: bool = False
    match: str = ""


class Rows(NamedTuple):
    run: str
    order: Order
    offset: int
    limit: int
    window: int
    judged: int  # new figures make it a new question, so the table keeps step with the status

    def ask(self, observer: Observer) -> ParameterTable:
        where = {"offset": self.offset, "limit": self.limit, "window": self.window}
        return observer.parameters(self.run, lags=0, **where, **self.order._asdict())


class OneParameter(NamedTuple):
    run: str
    name: str

    def ask(self, observer: Observer) -> ParameterDetail:
        return observer.parameter(self.run, self.name, points=400)


RunQuestion = AllRuns | OneRun
ParameterQuestion = Rows | OneParameter
