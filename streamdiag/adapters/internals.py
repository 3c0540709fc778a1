"""Names that an adapter needs and its sampler does not promise to keep, checked before sampling."""

import dis
import inspect
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pkgutil import resolve_name

from streamdiag.model.errors import StreamdiagError

# The oldest and the newest release of each sampler that CI runs.
TESTED = {
    "blackjax": ("1.2", "1.7"),
    "cmdstanpy": ("1.2", "2.0"),
    "emcee": ("3.1", "3.1"),
    "numpyro": ("0.19", "0.23"),
    "nutpie": ("0.16.5", "0.16.11"),
    "pymc": ("5.22", "6.5"),
}

# For each module, or class written as "module:Class", the names that are needed of it.
Internals = Mapping[str, Sequence[str]]


def check_internals(internals: Internals) -> None:
    """Raise unless the installed samplers have every one of these names."""
    for path, names in internals.items():
        package = path.partition(":")[0].partition(".")[0]
        try:
            owner = resolve_name(path)
        except (ImportError, AttributeError) as error:
            raise unsupported(package, f"cannot provide {path} ({error})") from error
        for name in names:
            if not (hasattr(owner, name) or name in _assigned_in(owner)):
                raise unsupported(package, f"has no {name} in {path}")


def unsupported(package: str, difference: str) -> StreamdiagError:
    """The error for a release that differs from those known, in the way that is given."""
    oldest, newest = TESTED[package]
    return StreamdiagError(
        f"The adapter cannot drive {package} {version(package)}, which {difference}. "
        f"It works with {package} {oldest} to {newest}: run "
        f'pip install "{package}=={newest}.*", or update streamdiag.'
    )


def _assigned_in(owner: object) -> set[str]:
    """The attributes that a class's methods assign, as some are absent until sampling is over."""
    return {
        instruction.argval
        for kind in getattr(owner, "__mro__", ())
        for method in filter(inspect.isfunction, vars(kind).values())
        for instruction in dis.get_instructions(inspect.unwrap(method))
        if instruction.opname == "STORE_ATTR"
    }
