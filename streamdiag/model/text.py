"""Users' text and numbers, made fit for a message or a screen."""

import html
import math
import time
from collections.abc import Sequence

# By a diagnostic's key or its first word, so that "ess" serves "ess_bulk" too.
_FORMATS = {
    "rhat": ".4f",
    "psrf": ".4f",
    "mcse": ".3g",
    "geweke": ".2f",
    "trend": ".2g",
    "slow": ".2g",
    "ess": ",.0f",
    "min_draws": ",.0f",
    "divergences": ",.0f",
    "ebfmi": ".2f",
    "acceptance": ".2f",
}
_MOST_BRIEF_LINES = 8


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def listing(items: Sequence[object], most: int = 5) -> str:
    """Join the first few items and count the rest."""
    shown = ", ".join(printable(str(item)) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def joined_by_and(items: Sequence[str], most: int = 5) -> str:
    """As `listing`, for a sentence: "a, b and c"."""
    if len(items) < 2 or len(items) > most:
        return listing(items, most)
    return f"{listing(items[:-1], most)} and {printable(items[-1])}"


def chain_list(chains: Sequence[int]) -> str:
    """Name some chains: "chain 2", "chains 0, 1 and 3", "chains 8 to 15"."""
    if len(chains) > 4 and chains[-1] - chains[0] == len(chains) - 1:
        return f"chains {chains[0]} to {chains[-1]}"
    return f"chain{'' if len(chains) == 1 else 's'} {joined_by_and([*map(str, chains)], 8)}"


def brief_text(lines: Sequence[str]) -> str:
    """A heading and the first few of the other lines, for a prompt."""
    return "\n  ".join(_first_lines(lines))


def brief_html(lines: Sequence[str]) -> str:
    """As `brief_text`, for a notebook. Its classes keep MathJax from reading `$` in a name."""
    lead, *rest = map(html.escape, _first_lines(lines))
    items = "".join(f"<li>{line}</li>" for line in rest)
    body = f"<strong>{lead}</strong>" + (f"<ul>{items}</ul>" if items else "")
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def _first_lines(lines: Sequence[str]) -> list[str]:
    more = len(lines) - _MOST_BRIEF_LINES
    shown = [printable(line) for line in lines[:_MOST_BRIEF_LINES]]
    return [*shown, f"and {more:,} more"] if more > 0 else shown


def number(value: float | None, spec: str = ".4g") -> str:
    """Format a figure; an undefined one is a dash."""
    return "-" if value is None or math.isnan(value) else format(value, spec)


def diagnostic(key: str, value: float | None, *, short: bool = False) -> str:
    """Format a diagnostic by its key, such as "rhat", "ess_bulk" or "trend".

    `short` is for a narrow column: R-hat loses a decimal, and an ESS of 12,345 becomes 12.3k.
    """
    spec = _FORMATS.get(key) or _FORMATS.get(key.partition("_")[0], ".3g")
    if spec == ",.0f":
        return short_count(value) if short else number(value, spec)
    if abs(value or 0) >= 10:
        return estimate(value, abs(value or 0), width=5 if short else 8)
    return number(value, ".3f" if short and spec == ".4f" else spec)


def target(value: float) -> str:
    """Format a threshold: 1.01, 4,000 or 0.00042."""
    return format(value, ".3g" if value < 1 else ",.10g")


def estimate(value: float | None, spread: float | None, width: int = 24) -> str:
    """Format a value with the digits that show `spread` to three figures, or as fit in `width`."""
    if value is None or not math.isfinite(value):
        return number(value)
    digits, exponent = 6, math.floor(math.log10(abs(value))) if value else 0
    if spread is not None and 0 < spread < math.inf:
        decimals = 2 - math.floor(math.log10(spread))
        digits = min(max(exponent + decimals + 1 if value else 0, 2), 17)
        spec = f"z.{max(decimals, 0)}f" if -3 <= decimals <= 5 else f".{digits - 1}e"
        if len(whole := format(value, spec)) <= width:
            return whole
    forms = (f"{value:.{fewer}g}" for fewer in range(digits, 1, -1))
    return next((form for form in forms if len(form) <= width), f"{value:.1g}")


def short_count(value: float | None) -> str:
    """Format a count or a rate in about five characters: 0.25, 1,200, 12.3k, 4.5M."""
    if value is None or not math.isfinite(value):
        return number(value)
    for unit, length, least in (("G", 1e9, 1e9), ("M", 1e6, 1e6), ("k", 1e3, 1e4)):
        if value >= 0.9995 * least:
            return f"{value / length:.3g}{unit}"
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def plural(count: int, noun: str) -> str:
    """Count a noun: "1 chain", "1,200 draws"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float | None) -> str:
    """Format seconds in the unit that suits them; unknown is a dash."""
    if seconds is None or not math.isfinite(seconds):
        return "-"
    for unit, length in (("d", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 1.5 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} s"


def date(seconds: float) -> str:
    """Format seconds since 1970 in local time, to the minute; unknown is a dash."""
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds)) if seconds else "-"


def size(count: float) -> str:
    """Format a count of bytes."""
    for unit, length in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= length:
            return f"{count / length:.1f} {unit}"
    return f"{count / 1e3:.0f} kB"


def rounded(count: float) -> int:
    """A forecast, rounded up to two significant digits."""
    unit = 10 ** max(0, math.floor(math.log10(max(count, 1))) - 1)
    return int(math.ceil(count / unit) * unit)


def percent(share: float) -> str:
    """Format a share: 12%, 1.5% or 0.024%."""
    return f"{share:.0%}" if share >= 0.0995 else f"{100 * share:.2g}%"
