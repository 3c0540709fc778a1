"""A clear error where the plot extra is missing."""

from importlib.util import find_spec

from streamdiag.model.errors import InputError
from streamdiag.model.text import listing


def need_plot_extra() -> None:
    if missing := [name for name in ("matplotlib", "jinja2") if find_spec(name) is None]:
        raise InputError(
            f"Plots need the plot extra, and {listing(missing)} cannot be found. "
            'In the streamdiag folder, run: pip install ".[plot]"'
        )
