"""How a monitor is set up. The command line reads this without loading the server."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    bind: str | None = None
    advertise: str | None = None
    on_demand: bool = False
    silent_after: float = 15.0
    keep_free_mb: int = 200
    idle_after: float = 30.0  # seconds without a request, before an idle on-demand monitor leaves
