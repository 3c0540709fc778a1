"""What a user can say about a table, where its contents leave the reading open."""

import re
import shlex
from dataclasses import dataclass, replace

from streamdiag.model.errors import InputError, whole_number

NONE = "none"  # in place of a column: no column has this role
WALKERS_ARE_NOT_SEQUENTIAL = "Walkers move together, so they cannot be --sequential. Drop it."
_DELIMITER_NAMES = {"tab": "\t", r"\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_FLAG = re.compile(
    r"(?<!\(or )--(chains|walkers|chain-column|counter|weights|delimiter|decimal|format) "
    r"(?:'([^']*)'|([\w.\[\]]*[\w\]]))"
)


@dataclass
class ReadOptions:
    """A column is given by its name, by its position from 1, or as "none"."""

    format: str | None = None
    chains: int | None = None
    walkers: int | None = None
    chain_column: str | int | None = None
    counter: str | int | None = None
    weights: str | int | None = None
    delimiter: str | None = None  # a space stands for any run of white space
    decimal: str | None = None
    names: tuple[str, ...] | None = None  # from `pipe --names`, in place of a header

    def __post_init__(self) -> None:
        self.format = self.format and self.format.lower()
        if self.chains is not None:
            self.chains = whole_number("The number of chains", self.chains)
        if self.walkers is not None:
            self.walkers = whole_number("The number of walkers", self.walkers)
        if self.decimal not in (None, ".", ","):
            raise InputError(f"The decimal mark is {self.decimal!r}. Give '.' or ','.")
        if self.delimiter is not None:
            self.delimiter = _DELIMITER_NAMES.get(self.delimiter, self.delimiter)
            if not re.fullmatch(r'[^\w"\r\n.+-]', self.delimiter):
                raise InputError(
                    f"The delimiter is {self.delimiter!r}. Give one character that is no part of "
                    "a number, or the word tab or space."
                )

    def for_each_of(self, files: int) -> ReadOptions:
        """`chains` describes a lone file. With several files, it only confirms their total."""
        return self if files == 1 else replace(self, chains=None)

    def refuse_all_but(self, source: object, *allowed: str) -> None:
        """An option that would have no effect on `source` is likely a mistake."""
        for name, value in vars(self).items():
            if value is not None and name not in ("format", "chains", *allowed):
                flag = name.replace("_", "-")
                raise InputError(
                    f"--{flag} {shlex.quote(str(value))} does not apply to {source}. Drop it."
                )


def as_keywords(message: str) -> str:
    """Advice for a caller in Python: `--chain-column core` becomes `chain_column='core'`."""

    def keyword(flag: re.Match[str]) -> str:
        value = flag[2] or flag[3]
        is_literal = value.isdecimal() or value in ("N", "NAME")
        return f"{flag[1].replace('-', '_')}={value if is_literal else repr(value)}"

    return _FLAG.sub(keyword, message)
