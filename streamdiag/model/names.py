"""How columns are named, and which columns a user's name or pattern means.

What comes from Python is named as ArviZ names it: `theta[Choate]`, `beta[0, 1]`. What comes from
Stan, R or a text file keeps the name that it has there: `beta[1,2]`.
"""

import difflib
import math
import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from fnmatch import translate
from itertools import product
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamdiag.model.errors import InputError
from streamdiag.model.record import LONGEST_NAME
from streamdiag.model.text import joined_by_and, listing

# Sampler statistics go by Stan's names here. These are ArviZ's for the same ones.
ARVIZ_STATISTICS = {
    "lp": "lp__",
    "diverging": "divergent__",
    "energy": "energy__",
    "acceptance_rate": "accept_stat__",
    "step_size": "stepsize__",
    "tree_depth": "treedepth__",
    "n_steps": "n_leapfrog__",
}
UNJUDGED_DENSITY = "log_density__"
# The factor that makes each a log density. Posteriors come first, and likelihoods stand in.
LOG_DENSITIES = {
    UNJUDGED_DENSITY: 1.0,
    **dict.fromkeys(("lp__", "lp", "logjoint", "log_density", "log_prob", "lnprob", "logp"), 1.0),
    **dict.fromkeys(("posterior", "Posterior", "joint", "post", "logpost", "log_posterior"), 1.0),
    **dict.fromkeys(("minuslogpost", "minusloglike__"), -1.0),
    **dict.fromkeys(("loglik__", "loglik", "LnL", "lnL", "Lh", "likelihood", "Likelihood"), 1.0),
    **dict.fromkeys(("deviance", "MCMCOBJ"), -0.5),
}
_ONLY_BESIDE_PRIOR = ("joint", "post")  # elsewhere these are likely names for a coefficient
_MOST_COMPARED = 2000
# An array's name may itself be part of a Stan tuple, as in `pairs[1].2[3]`.
_ELEMENT = re.compile(r"((?:[^\[\]]|\[[\d,]+\]\.(?=\d))+)\[(.*)\]", re.DOTALL)
# What may follow a variable's name: an index, a tuple's slot, or a complex number's part.
_PARTS = r"(?s:(?:\.(?:\d+|real|imag))*(?:\[.*\](?:\.\d+)*)?)\Z"


def is_parameter(name: str) -> bool:
    """Columns ending in `__` are sampler statistics; `lp__` is diagnosed too."""
    return name == "lp__" or not name.endswith("__")


def log_density(names: Sequence[str]) -> tuple[int, float] | None:
    """The column that best stands for the log density, and the factor that turns it into one."""
    present = set(names)
    for name, factor in LOG_DENSITIES.items():
        if name in present and (name not in _ONLY_BESIDE_PRIOR or "prior" in present):
            return names.index(name), factor
    return None


def is_log_density(name: str) -> bool:
    return log_density([name]) is not None


def folded(names: Sequence[str]) -> str:
    """Names for a sentence, each variable's elements together: "mu and theta[1..8]"."""
    indices: dict[tuple[str, bool], list[str]] = defaultdict(list)
    for name in names:
        element = _ELEMENT.fullmatch(name)
        variable, index = element.groups() if element else (name, "")
        indices[variable, bool(element)].append(index)
    parts = []
    for (variable, is_array), own in indices.items():
        if not is_array:
            parts.append(variable)
        elif len(own) > 1 and (ranges := _ranges(own)):
            parts.append(f"{variable}[{ranges}]")
        elif len(own) > 2:
            parts.append(f"{len(own):,} elements of {variable}")
        else:
            parts += [f"{variable}[{index}]" for index in own]
    return joined_by_and(parts)


def numbered(labels: Iterable[Hashable]) -> list[int]:
    """A number for each label, from 0 in order of first appearance."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(label, len(numbers)) for label in labels]


def variable_numbers(names: Iterable[str]) -> NDArray[np.intp]:
    """For each name, a number that the elements of one array share."""
    return np.array(numbered(name.partition("[")[0] for name in names), np.intp)


def varied_first(variables: NDArray[np.intp], missing: int) -> NDArray[np.intp]:
    """An order for `variable_numbers` that come worst first. The first `missing` miss the rule.

    Each variable's worst element comes before any variable's second, so that one long array hides
    no other. Those that miss stay ahead of those that do not.
    """
    places = np.arange(len(variables))
    passes = places >= missing
    counts = np.bincount(groups := 2 * variables + passes)
    ranks = np.empty_like(places)  # of each within its group
    ranks[np.argsort(groups, kind="stable")] = places - np.repeat(counts.cumsum() - counts, counts)
    return np.lexsort((ranks, passes))


def _ranges(indices: list[str]) -> str:
    """As `1..8` or `1..2,1..3`, if the indices are whole numbers that fill such a range."""
    if not all(re.fullmatch(r"[0-9]+(, ?[0-9]+)*", index) for index in indices):
        return ""
    rows = [index.split(",") for index in indices]
    if len(set(map(len, rows))) > 1:
        return ""
    axes = [sorted({*map(int, axis)}) for axis in zip(*rows, strict=True)]
    if math.prod(axis[-1] - axis[0] + 1 for axis in axes) != len(indices):
        return ""
    separator = ", " if ", " in indices[0] else ","
    return separator.join(f"{a[0]}..{a[-1]}" if len(a) > 1 else str(a[0]) for a in axes)


def checked_names(names: Iterable[str]) -> tuple[str, ...]:
    """A user's names, which must be distinct strings."""
    if isinstance(names, set | frozenset):
        raise InputError("names is a set, which has no order. Give a list, in the columns' order.")
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise InputError(f"names is {names!r}. Give a list of strings, one for each column.")
    given = tuple(names)
    if wrong := [repr(name) for name in given if not (isinstance(name, str) and name)]:
        raise InputError(f"Names must be non-empty strings, not {listing(wrong)}. Rename them.")
    if len(set(given)) < len(given):
        twice = [name for name, count in Counter(given).items() if count > 1]
        raise InputError(f"More than one column is named {listing(twice)}. Give each its own name.")
    return tuple(map(str, given))


def column_names(
    variables: Mapping[str, Any],
    axes: int,
    dims: Mapping[str, Sequence[str | None]] | None = None,
    coords: Mapping[str, Iterable[object] | None] | None = None,
    separator: str = ", ",
) -> list[str]:
    """A name for each element of arrays whose first `axes` axes are draws, or chains and draws.

    A complex variable `z` is two real ones, `z.real` and `z.imag`.
    """
    names = []
    for name, values in variables.items():
        labels = [(coords or {}).get(dim or "") for dim in (dims or {}).get(name, ())]
        for part in (".real", ".imag") if np.iscomplexobj(values) else ("",):
            names += element_names(f"{name}{part}", values.shape[axes:], labels, separator)
    return names


def element_names(
    name: str,
    shape: Sequence[int],
    labels: Sequence[Iterable[object] | None] = (),
    separator: str = ", ",
) -> list[str]:
    """In C order. Labels that repeat or are too long give way to positions, counted from 0."""
    axes = [list(map(str, range(size))) for size in shape]
    for axis, given in enumerate(labels[: len(shape)]):
        if given is not None and len(texts := label_texts(given)) == shape[axis]:
            axes[axis] = texts
    names = [f"{name}[{separator.join(index)}]" for index in product(*axes)] if axes else [name]
    if labels and (len(set(names)) < len(names) or any(len(n) > LONGEST_NAME for n in names)):
        return element_names(name, shape)
    return names


def label_texts(labels: Iterable[Any]) -> list[str]:
    """Coordinates as ArviZ prints those of a saved file, whatever type or unit holds them now."""
    values = list(labels)
    if all(isinstance(x, datetime | np.datetime64) and not getattr(x, "tzinfo", 0) for x in values):
        times = (np.datetime64(x.isoformat()) if isinstance(x, datetime) else x for x in values)
        return [str(np.datetime_as_string(time, "ns")) for time in times]
    if all(isinstance(value, timedelta | np.timedelta64) for value in values):
        values = [np.timedelta64(value, "us") for value in values]
    elif all(isinstance(value, Real) for value in values):
        values = np.array(values).tolist()
    return [f"{value}" for value in values]


def renamed_statistics(found: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Those of a sampler's statistics that `names` gives a column for."""
    return {column: found[own] for own, column in names.items() if own in found}


def numbered_names(count: int) -> list[str]:
    """For the columns of a text file that names none."""
    return [f"x[{column + 1}]" for column in range(count)]


def stan_name(heading: str) -> str:
    """As cmdstanpy has it: `b.1.2` is `b[1,2]`, `z.real` is `z[real]`, and `t:1` is `t.1`."""
    slots = (slot.partition(".") for slot in heading.split(":"))
    return ".".join(
        f"{name}[{index.replace('.', ',')}]" if index else name for name, _, index in slots
    )


class Variable(NamedTuple):
    """Columns that fill a whole array."""

    name: str
    axes: list[list[str]]  # the labels along each dimension
    columns: list[int]  # in C order
    separator: str = ", "  # between the labels in its elements' names


def variables_in(names: Sequence[str]) -> Iterator[Variable]:
    """Gather `theta[1,2]` and its like. Elements that fill no whole array stay single."""
    families: dict[tuple[str, bool], dict[str, int]] = defaultdict(dict)
    for column, name in enumerate(names):
        element = _ELEMENT.fullmatch(name)
        family, index = element.groups() if element else (name, "")
        families[family, bool(element)][index] = column
    for (family, is_array), members in families.items():
        indices = list(members)
        separator = ", " if all(", " in index for index in indices) else ","
        axes = _axes(indices, separator) if is_array else []
        if len(axes) == 1 and all(re.fullmatch(r"\d+(, ?\d+)+", index) for index in indices):
            yield from (Variable(names[column], [], [column]) for column in members.values())
        else:
            columns = [members[separator.join(index)] for index in product(*axes)]
            yield Variable(family, axes, columns, separator)


def _axes(indices: list[str], separator: str) -> list[list[str]]:
    """A separator parts two axes only if every label before it meets every label after it."""
    first, whole = indices[0], set(indices)
    for found in re.finditer(separator, first):
        head, tail = first[: found.end()], first[found.start() :]
        before = [index.removesuffix(tail) for index in indices if index.endswith(tail)]
        after = [index.removeprefix(head) for index in indices if index.startswith(head)]
        is_enclosed = sum(map(head.count, "([")) > sum(map(head.count, ")]"))  # as in (0, 5]
        fits = not is_enclosed and len(before) * len(after) == len(indices)
        if fits and whole == set(map(separator.join, product(before, after))):
            return [before, *_axes(after, separator)]
    return [indices]


def glob_regex(pattern: str) -> str:
    """For a glob in which only `*` and `?` are special: brackets stand for themselves."""
    return translate(pattern.replace("[", "[[]"))


def matcher(patterns: Iterable[str]) -> re.Pattern[str]:
    """Matches any of these globs. `beta` also means each of its elements."""
    choices = []
    for pattern in patterns:
        whole = glob_regex(compact(pattern))[:-2].replace(",", ", *")  # without its final \z
        # `z[1]` also means a complex element's parts, `z[1,real]` and `z[1,imag]`.
        choices.append(re.sub(r"\\\]\)$", r"(?:,real|,imag)?\\])", whole))
    return re.compile(f"(?:{'|'.join(choices) or '(?!)'}){_PARTS}")


def matches(patterns: Sequence[str], names: Sequence[str]) -> list[list[int]]:
    """For each pattern, the places of the names that it matches.

    A pattern is tried only on names that hold its plain text, so that long lists stay quick.
    """
    places = sorted(range(len(names)), key=(texts := list(map(compact, names))).__getitem__)
    ordered, found = [texts[place] for place in places], []
    for pattern in map(compact, patterns):
        # Without a last bracket, since `z[1]` also means `z[1,real]`.
        head, *parts = re.split(r"[*?]", pattern.removesuffix("]"))
        first, part = bisect_left(ordered, head), max(parts, key=len, default="")
        last = bisect_right(ordered, head, first, key=lambda text: text[: len(head)])
        likely = [places[at] for at in range(first, last) if part in ordered[at]]
        if [texts[place] for place in likely] != [pattern]:  # compiling one takes a millisecond
            match = matcher([pattern]).match
            likely = [place for place in likely if match(names[place])]
        found.append(likely)
    return found


def compact(name: str) -> str:
    """Without the spaces after commas, which never matter in what a user types."""
    return re.sub(", +", ",", name) if ", " in name else name


def split_names(text: str) -> list[str]:
    """Split a list at commas, but not at the one in `theta[1,2]` or `SIGMA(1,1)`."""
    return [name.strip() for name in re.findall(r"(?:\[[^\]]*\]|\([^)]*\)|[^,])+", text)]


def nearest(name: str, names: Sequence[str]) -> str | None:
    """The one of `names` that a mistyped name or pattern most likely meant, if any is close."""
    families: dict[str, list[str]] = defaultdict(list)
    for each in names:
        families[each.partition("[")[0].casefold()].append(each)
    wanted = name[:LONGEST_NAME].partition("[")[0].casefold().strip("*")
    alike = sorted(families, key=lambda family: family[:2] != wanted[:2])[:_MOST_COMPARED]
    for family in [wanted] if wanted in families else difflib.get_close_matches(wanted, alike, 1):
        members = families[family][:_MOST_COMPARED]
        if "[" not in name:
            return members[0]
        return difflib.get_close_matches(name[:LONGEST_NAME], members, 1, cutoff=0)[0]
    return None


def column_named(names: Sequence[str], name: str) -> int:
    """The column that a user means by one name."""
    if name in names:
        return names.index(name)
    wanted = compact(str(name))
    for column, each in enumerate(names):
        if compact(each) == wanted:
            return column
    if elements := list(filter(matcher([wanted]).match, names)):
        raise InputError(f"There is no parameter {name!r}. Choose one of {listing(elements, 8)}.")
    raise InputError(f"There is no parameter {name!r}. {suggestion(wanted, names)}")


def columns_matching(names: Sequence[str], patterns: Iterable[str]) -> set[int]:
    """Each pattern is a name, a glob, or several of those with commas between."""
    chosen: set[int] = set()
    known = set(map(compact, names))
    for given in patterns:
        for pattern in [given] if compact(given) in known else split_names(given) or [given]:
            if not (found := set(matches([pattern], names)[0])):
                raise InputError(f"{pattern!r} matches no parameter. {suggestion(pattern, names)}")
            chosen |= found
    return chosen


def suggestion(name: str, names: Sequence[str]) -> str:
    """The remedy for a name or pattern that matches none of `names`."""
    choices = f"Choose from {listing(names, 8)}."
    return f"Did you mean {near!r}? {choices}" if (near := nearest(name, names)) else choices
