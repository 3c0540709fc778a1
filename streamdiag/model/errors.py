"""Errors whose message names the cause and the remedy; commands print them without a traceback."""

import contextlib
import inspect
import traceback
import warnings
from collections.abc import Iterator
from typing import Any


class StreamdiagError(Exception):
    """Base of every error that streamdiag raises on purpose."""


class InputError(StreamdiagError, ValueError):
    """A draw, name, rule, option or file is not usable as given."""


class MonitorError(StreamdiagError, RuntimeError):
    """The monitor cannot be reached, or it refused a request."""


class UndeliveredError(MonitorError):
    """A chain was closed while some of its draws had not reached the monitor."""


class AbandonedError(StreamdiagError):
    """A run has no verdict and all its samplers have gone. A sampler can still rejoin it."""


class MissingExtraError(InputError, ImportError):
    """An optional dependency is not installed."""


def warn_caller(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Warn at the line that called streamdiag. A sampler's own code may lie in between."""
    frames = traceback.walk_stack(inspect.currentframe())
    modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
    outermost = max(depth for depth, name in enumerate(modules) if name.startswith("streamdiag."))
    warnings.warn(message, category, stacklevel=outermost + 2)


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """An argument as an `int`; 20.0 and numpy's integers will do."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if value == (number := int(value)) and number >= least:
            return number
    raise InputError(f"{name} is {value!r:.80}. Give a whole number, {least} or more.")


@contextlib.contextmanager
def needing(extra: str) -> Iterator[None]:
    """Wraps the imports that an extra provides."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs the {extra} extra, and {error.name} is not installed. "
            f'In the streamdiag folder, run: pip install ".[{extra}]"'
        ) from error
