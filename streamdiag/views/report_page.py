"""What a report's page holds, whether its draws are finished or still arriving."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from streamdiag.analysis.printing import FLAG, Grid
from streamdiag.model.errors import needing
from streamdiag.model.finding import Finding
from streamdiag.model.status import RUNNING
from streamdiag.model.verdict import Blocker, Verdict
from streamdiag.views import evidence
from streamdiag.views.pages import render, replace_file
from streamdiag.views.plot_images import PlotImages
from streamdiag.views.plots import Plot, UndefinedError, chain_colours, plot
from streamdiag.views.shown import Shown

with needing("plot"):
    from matplotlib.colors import to_hex

# The style of the headline, by state. Any other state is shown as a warning.
_TONES = {
    "converged": "good",
    **dict.fromkeys(("not_converged", "failed", "out_of_budget", "ended"), "bad"),
    **dict.fromkeys(RUNNING, "live"),
}
_MOST_OF_A_CONDITION = 2


class Picture(NamedTuple):
    title: str
    reading: str
    address: str = ""  # of the image
    why_not: str = ""  # the reason, if there is no image


class Check(NamedTuple):
    text: str
    is_met: bool


class Card(NamedTuple):
    """A statement beside the plots that show it."""

    heading: str
    pictures: list[Picture]
    message: str = ""
    remedy: str = ""
    parameters: Sequence[str] = ()
    checks: Sequence[Check] = ()


class Section(NamedTuple):
    name: str
    figures: list[tuple[str, str]]  # its row of the table
    pictures: list[Picture]


class Reload(NamedTuple):
    every: int  # seconds
    stale_after: float  # seconds from the writing


@dataclass
class Page:
    title: str  # the source and its size
    state: str  # a run's, or the status of a judgement
    headline: str
    chains: int
    details: list[str] = field(default_factory=list)  # under the headline
    cards: list[Card] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what a reader of files cut or noticed
    checks: list[Check] = field(default_factory=list)  # unless a card has them
    progress: Grid | None = None  # a row a chain
    table: Grid | None = None
    table_note: str = ""
    errors: Grid | None = None  # more figures of the same rows
    remarks: list[str] = field(default_factory=list)
    sampler: list[Picture] = field(default_factory=list)
    warmup: list[Picture] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    sections_note: str = ""
    tests: list[Grid] = field(default_factory=list)
    test_remarks: list[str] = field(default_factory=list)
    as_of: float = field(default_factory=time.time)

    def write(self, path: Path, reload: Reload | None = None, notice: str = "") -> None:
        """Only a page that reloads has a script."""
        content = render(
            "report.html",
            page=self,
            tone=_TONES.get(self.state, "warn"),
            written=time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(self.as_of)),
            now=time.time(),
            reload=reload,
            notice=notice,
            colours=[to_hex(colour) for colour in chain_colours(self.chains)],
            anchors={section.name: f"p{index}" for index, section in enumerate(self.sections)},
            flag=FLAG,
        )
        replace_file(path, content)


class Painter:
    """Makes the pictures, cards and sections of a page."""

    def __init__(self) -> None:
        self._images = PlotImages()

    def pictures(self, plots: Iterable[Plot]) -> list[Picture]:
        return [*map(self._picture, plots)]

    def finding(self, finding: Finding, shown: Shown) -> Card:
        pictures = self.pictures(evidence.evidence(finding, shown))
        heading = evidence.heading(finding)
        return Card(heading, pictures, finding.message, finding.remedy, finding.parameters)

    def shortfall(self, heading: str, blockers: list[Blocker], shown: Shown) -> Card:
        """The worst misses of each condition, beside the first parameter that they name."""
        chosen = []
        for condition in dict.fromkeys(blocker.condition for blocker in blockers):
            chosen += [b for b in blockers if b.condition == condition][:_MOST_OF_A_CONDITION]
        named = [b for b in chosen if b.parameter and b.parameter in shown.worst_first]
        plots = []
        if shown.end and (names := [b.parameter for b in named] or [*shown.worst_first[:1]]):
            is_imprecise = bool(named) and named[0].condition.startswith(("within", "mcse"))
            plots = evidence.mixing_plots(shown, str(names[0]), is_imprecise=is_imprecise)
        checks = [Check(blocker.message, False) for blocker in chosen]
        return Card(heading, self.pictures(plots), checks=checks)

    def section(self, shown: Shown, table: Grid, place: int, kinds: Iterable[str]) -> Section:
        """The figures and the plots of the parameter in this row of a table."""
        name = table.names.cells[place]
        figures = [
            (column.heading, column.cells[place]) for group in table.groups for column in group
        ]
        series = shown.series(name, with_warmup=True)
        return Section(name, figures, self.pictures(plot(kind, series) for kind in kinds))

    def _picture(self, shown: Plot) -> Picture:
        try:
            return Picture(shown.title, shown.reading, self._images.address(shown))
        except UndefinedError as why:
            return Picture(shown.title, shown.reading, why_not=str(why))


def verdict_sentence(verdict: Verdict) -> str:
    """Its headline, as a sentence."""
    status, _, rest = verdict.headline.partition(":")
    return f"{status.replace('_', ' ').capitalize()}:{rest}."
