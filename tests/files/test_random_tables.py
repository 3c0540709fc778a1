"""Known draws in random layouts and dialects read back exactly or are refused."""

from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import numpy as np
from support import ar

from streamdiag.formats.files import Parser
from streamdiag.formats.paths import in_natural_order
from streamdiag.model.errors import InputError

NAMES = ["mu", "x", "theta[1,2]", "time", "energy", "k", "tau.y", "state", "σ"]  # noqa: RUF001


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def known_draws(rng):
    """The first parameter is real; others may be counts."""
    chains, length, width = pick(rng, 1, 1, 2, 3, 12), pick(rng, 40, 300), rng.integers(1, 5)
    x = (ar(0.9, chains, length, width, rng.integers(1 << 30)) * pick(rng, 1, 3000)).round(5)
    for column in range(1, width):
        if rng.random() < 0.3:
            x[..., column] = rng.poisson(pick(rng, 4, 900), (chains, length))
    return x, [NAMES[place] for place in rng.permutation(len(NAMES))[:width]]


def laid_out(rng, x, names):
    """Comments, (heading, cells) columns, the draws they stand for, and whether they say so."""
    chains, length, width = x.shape
    form = pick(rng, "labelled", "walkers", "header", "beside", "long", "odd label", "bare")
    form = pick(rng, "plain", "plain", "weighted") if chains == 1 else form
    if form == "bare" and length < 300:
        form = "labelled"  # too few rows to show anything
    chain, draw = np.indices((chains, length))
    in_turn = form in ("header", "bare") or rng.random() < 0.5
    chain, draw = (each.T.ravel() if in_turn else each.ravel() for each in (chain, draw))
    columns = [(name, x[chain, draw, place]) for place, name in enumerate(names)]
    extra, comments = [], []
    if form == "beside":
        draw, heading = np.arange(length), pick(rng, "chain{}.{}", "X{}.{}", "chain:{}.{}")
        columns = [
            (heading.format(c + 1, name), x[c, :, place])
            for c in range(chains)
            for place, name in enumerate(names)
        ]
    elif form == "long":
        columns = [(".value", np.concatenate([cells for _, cells in columns]))]
        extra = [(".variable", np.repeat(names, len(draw))), (".chain", np.tile(chain, width))]
        return [], [*extra, (".iteration", np.tile(draw, width)), *columns], x, True
    elif form == "weighted":
        weights = rng.geometric(0.5, length)
        extra, x = [("weight", weights)], np.repeat(x, weights, axis=1)
    elif form == "header":
        comments = [f"#walkers={chains}"]
    elif form in ("labelled", "walkers", "odd label"):
        heading = {"labelled": pick(rng, "chain", ".chain"), "walkers": "walker"}.get(form, "node")
        extra = [(heading, pick(rng, chain + 1, np.char.add("n", chain.astype(str))))]
    if rng.random() < 0.6:
        counts = pick(rng, 0, 1, 5000) + pick(rng, 1, 100) * draw
        extra.append((pick(rng, "iter", "Gen", "n"), counts))
    if rng.random() < 0.2:
        extra.append(("model", rng.choice(["HKY", "GTR"], len(draw))))
    for column in extra:
        columns.insert(rng.integers(len(columns) + 1), column)
    return comments, columns, x, form not in ("odd label", "bare", "weighted")


def saved(rng, comments, columns):
    delimiter, decimal = pick(rng, ",", ";", "\t", " ", "|"), pick(rng, ".", ".", ",")
    is_quoted, end = rng.random() < 0.15, pick(rng, "\n", "\r\n", "\r")
    decimal = "." if len(columns) == 1 else decimal

    def cell(value):
        text = value if isinstance(value, str) else f"{value:.12g}".replace(".", decimal)
        return f'"{text}"' if is_quoted or delimiter in text else text

    headings, cells = zip(*columns, strict=True)
    spare = delimiter * (rng.random() < 0.2)
    lines = [
        delimiter.join(map(cell, row)) + spare for row in [headings, *zip(*cells, strict=True)]
    ]
    for _ in range(rng.integers(3)):
        lines.insert(rng.integers(len(lines) + 1), pick(rng, "", "# a remark, with a comma"))
    settings = [f"    q{n} - exp 10.00" for n in range(pick(rng, 3, 70))]
    preamble = pick(rng, [], [], ["Draws of the second model, made on 2 May"], settings)
    return ("\ufeff" * (rng.random() < 0.2) + end.join([*preamble, *comments, *lines, ""])).encode()


def read(pieces):
    parser, chains = Parser(Path("draws.txt")), defaultdict(list)
    try:
        for piece in [*filter(None, pieces), b""]:
            for block in parser.feed(piece, final=not piece):
                chains[block.label] += block.values.tolist()
    except InputError:
        return None
    return parser.names, [chains[label] for label in in_natural_order(chains)], parser.notes()


def test_random_layouts_read_back_exactly_or_are_refused(seeds=range(400)):
    for seed in seeds:
        rng = np.random.default_rng(seed)
        x, names = known_draws(rng)
        comments, columns, expected, is_announced = laid_out(rng, x, names)
        data = saved(rng, comments, columns)
        whole = read([data])
        if whole is not None or is_announced:
            assert whole and whole[:2] == (tuple(names), expected.tolist()), (seed, data[:300])
        cuts = [0, *sorted(rng.integers(len(data), size=12)), len(data)]
        assert read([data[start:stop] for start, stop in pairwise(cuts)]) == whole, seed
        if len(data) < 10_000:
            assert read(data.splitlines(keepends=True)) == whole, seed
