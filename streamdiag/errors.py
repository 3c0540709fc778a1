"""Errors whose message names the cause and the remedy; commands print them without a traceback."""


class StreamdiagError(Exception):
    """Base of every error that streamdiag raises on purpose."""


class InputError(StreamdiagError, ValueError):
    """A draw, name, rule, option or file is not usable as given."""


class MonitorError(StreamdiagError, RuntimeError):
    """The monitor cannot be reached, or it refused a request."""


class UndeliveredError(MonitorError):
    """A chain was closed while some of its draws had not reached the monitor."""
