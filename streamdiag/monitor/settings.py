"""How a monitor is set up. The command line reads this without loading the server."""

from dataclasses import dataclass

SILENT_AFTER = 15.0
KEEP_FREE_MB = 200


@dataclass(frozen=True)
class Settings:
    bind: str | None = None
    advertise: str | None = None
    on_demand: bool = False
    silent_after: float = SILENT_AFTER
    keep_free_mb: int = KEEP_FREE_MB
    idle_after: float = 30.0  # seconds until an on-demand monitor with no unfinished run leaves
