"""A CSV as people save it reads like a clean one, or gets a message that names the cause."""

from itertools import pairwise

import numpy as np
import pytest

from streamdiag.analysis.sources import load
from streamdiag.formats.files import Parser
from streamdiag.model.errors import InputError

NAMES = ("mu", "theta[1,2]", "log sigma")
VALUES = np.random.default_rng(0).normal([0, 5000, -3], [1, 2000, 0.1], (70, 3)).round(5)


def table(delimiter=",", decimal=".", values=VALUES, names=NAMES, quote=False):
    def cell(text):
        return f'"{text}"' if quote or delimiter in text else text

    rows = [names, *([f"{x:.5f}".replace(".", decimal) for x in row] for row in values)]
    return [delimiter.join(map(cell, row)) for row in rows]


def saved_at_random(rng):
    delimiter = str(rng.choice([",", ";", "\t", " ", "|"]))
    width, length = int(rng.integers(1, 4)), rng.choice([2, 9, 70])
    names, values = NAMES[:width], VALUES[:length, :width]
    decimal = rng.choice([".", ","]) if width > 1 else "."
    lines = table(delimiter, decimal, values, names, quote=rng.random() < 0.2)
    if rng.random() < 0.2 and delimiter != " ":
        lines = [line + delimiter for line in lines]
    for _ in range(rng.integers(3)):
        blank = rng.choice(["", "  ", delimiter * (width - 1), "# a remark, with a comma"])
        lines.insert(rng.integers(len(lines) + 1), blank)
    if rng.random() < 0.5:
        title = rng.choice(["Posterior draws of the model", "Run 3, made on 2 May", "sep=;"])
        lines.insert(0, title + delimiter * (width - 1) * (rng.random() < 0.5))
    end = rng.choice(["\n", "\r\n", "\r"])
    text = "\ufeff" * (rng.random() < 0.3) + end.join(lines) + str(end) * (rng.random() < 0.7)
    return text.encode(), names, values


def test_any_mix_of_habits_reads_as_the_clean_file(read):
    for seed in range(600):
        data, names, values = saved_at_random(np.random.default_rng(seed))
        draws = read(data)
        assert (draws.names, draws.notes) == (names, ()), (seed, data[:200])
        np.testing.assert_array_equal(draws.values, values[None], err_msg=str(data[:200]))


def test_where_the_bytes_are_cut_changes_nothing(tmp_path):
    for seed in range(150):
        rng = np.random.default_rng(seed)
        data, names, values = saved_at_random(rng)
        parser, blocks = Parser(tmp_path / "draws.csv"), []
        cuts = [0, *sorted(rng.integers(len(data), size=30)), len(data)]
        for start, stop in pairwise(cuts):
            blocks += parser.feed(data[start:stop])
        blocks += parser.feed(b"", final=True)
        assert parser.names == names, seed
        np.testing.assert_array_equal(np.concatenate([block.values for block in blocks]), values)


@pytest.mark.parametrize(
    ("header", "prefix"),
    [('"",', '"{n}",'), ("", '"{n}",'), (",", "{n},"), ("X,", "{n},"), (".draw,", "{n},")],
)
def test_row_names_and_counters_are_not_parameters(read, header, prefix):
    first, *rows = table()
    draws = read([header + first, *(prefix.format(n=n) + row for n, row in enumerate(rows, 1))])
    assert draws.names == NAMES
    np.testing.assert_array_equal(draws.values[0], VALUES)


@pytest.mark.parametrize("labels", [(2, 10), ("run 2", "run 10")])
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_chain_column_parts_the_chains(read, labels, interleaved):
    first, *rows = table()
    keyed = [(labels[n // 35], n % 35, row) for n, row in enumerate(rows)]
    keyed = sorted(keyed, key=lambda row: row[1]) if interleaved else keyed
    draws = read([f"chain,draw,{first}", *(",".join(map(str, row)) for row in keyed)])
    np.testing.assert_array_equal(draws.values, VALUES.reshape(2, 35, 3))


@pytest.mark.parametrize(
    ("header", "names"),
    [([], ("x[1]", "x[2]", "x[3]")), (["0,1,2"], ("0", "1", "2")), (["# a b c"], ("a", "b", "c"))],
)
def test_headers_from_numpy_and_pandas(read, header, names):
    draws = read(header + table()[1:])
    assert draws.names == names
    np.testing.assert_array_equal(draws.values[0], VALUES)


def test_a_header_of_a_counter_and_numbers(read):
    draws = read(["iter,2001,2002,2003", *(f"{n},{row}" for n, row in enumerate(table()[1:]))])
    assert draws.names == ("2001", "2002", "2003")
    np.testing.assert_array_equal(draws.values[0], VALUES)


@pytest.mark.filterwarnings("error")
def test_infinite_first_rows_give_no_warning(read):
    draws = read(["iter,b,c", *["-inf,1e308,inf", "-inf,-1e308,inf"] * 2, *table()[1:]])
    np.testing.assert_array_equal(draws.values[0, 4:], VALUES)


def test_other_spellings_of_numbers(read):
    draws = read(["a;b;c", "1,5D+02;TRUE;NA", "\u22122,5;false;-Inf", "1.234,5;1;"])
    expected = [[150, 1, np.nan], [-2.5, 0, -np.inf], [1234.5, 1, np.nan]]
    np.testing.assert_array_equal(draws.values[0], expected)


def test_columns_of_one_name_are_both_kept(read):
    draws = read(table(names=("a", "a", "a (2)")))
    assert len(set(draws.names)) == 3
    np.testing.assert_array_equal(draws.values[0], VALUES)


@pytest.mark.parametrize("cut", [1, 3, 9, 12])
def test_a_cut_last_row_is_left_out(read, cut):
    draws = read("\n".join(table())[:-cut])
    np.testing.assert_array_equal(draws.values[0], VALUES[:-1])
    assert "cut short" in draws.notes[0]


@pytest.mark.parametrize("line", [2, 40, 70])
@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("1.5,oops,2.5", "'oops' in column theta.* is not a number"),
        ("#DIV/0!,1.5,2.5", "'#DIV/0!' in column mu"),
        ("1.5,2.5", "2 cells"),
        ("1.5,2.5,3.5,4.5", "4 cells"),
        ('1.5,"1,234",2.5', "decimal point"),
        ("1.5,12%,2.5", "not a plain number"),
        ('1.5,"2.5,3.5', "2 cells"),
    ],
)
def test_damage_is_named_by_file_line_and_cause(read, line, row, cause):
    lines = table()
    lines[line - 1] = row
    with pytest.raises(InputError, match=rf"draws\.csv, line {line}: .*{cause}"):
        read(lines)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no rows"),
        ("a,b\n", "no rows"),
        ("a,b\n0,5,1,5\n0,25,1,75\n", "line 2: .*--decimal"),
        ("0,5\n1,25\n", "could separate cells or be decimal commas"),
        ("a\tb\n1,234\t2,345\n3,456\t4,567\n", "decimals or thousands"),
        ("a,b\nkg,m\n1.5,2.5\n", "line 2: .*could be the header"),
        ("a,b\n-,-\n1.5,2.5\n2.5,1.5\n3.5,1.5\n", "line 2: '-'"),
        ("a,b\n1.5,2.5\na,b\n2.5,1.5\n", "line 3: the header comes again"),
        ("draw,a\n1,0.5\n2,0.7\n1,0.1\n2,0.2\n", "line 4: .*--chain-column"),
        ("draw,a\n3,0.5\n2,0.7\n1,0.1\n", "line 3: .*out of order"),
        ("draw,name,value\n1,a,0.5\n1,b,0.7\n2,a,0.1\n", "b and the other names"),
        ("a,b\n1.5,2.5\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_what_is_ambiguous_is_refused(read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)


def test_files_must_be_chains_of_one_run(tmp_path):
    texts = {"a": "x,y\n1.5,2.5\n", "b": "y,x\n4.5,3.5\n5.5,6.5\n", "c": "x,z\n1.5,2.5\n"}
    a, b, c = (str(tmp_path / name) for name in texts)
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    draws = load([a, b])
    np.testing.assert_array_equal(draws.values, [[[1.5, 2.5]], [[3.5, 4.5]]])
    assert "first 1 of each" in draws.notes[0]
    for sources, cause in (([a, c], "y, z"), ([a, a], "twice"), ([a, a + "x"], "no file")):
        with pytest.raises(InputError, match=cause):
            load(sources)
    with pytest.raises(InputError, match="Choose from stan"):
        load([a], format="excel")


def test_a_folder_or_a_file_with_no_rows_is_explained(read, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="no rows"):
        read("a;b\n", decimal=",")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="is a folder"):
        load(["./"])


def test_a_format_makes_chains_of_files_that_are_named_like_companions(read):
    files = {"chain1.mcmc": table(), "chain2.mcmc": table()}
    with pytest.raises(InputError, match="--format csv"):
        read(files)
    np.testing.assert_array_equal(read(files, format="csv").values, [VALUES, VALUES])
