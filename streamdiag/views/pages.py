"""Self-contained HTML pages: escaped templates, with figures embedded as images."""

import base64
import io
from pathlib import Path

from streamdiag.model.errors import InputError, needing
from streamdiag.model.text import number, plural, printable

with needing("plot"):
    import jinja2
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from PIL import Image

DPI = 130

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("streamdiag.views"),
    autoescape=True,
    finalize=lambda value: printable(value) if type(value) is str else value,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(number=number, plural=plural)


def render(template: str, **values: object) -> bytes:
    return _templates.get_template(template).render(values).encode()


def image_address(figure: Figure) -> str:
    """A `data:` address. A 128-colour PNG is a third the size of a full one, and looks the same."""
    figure.set_dpi(DPI)
    canvas = FigureCanvasAgg(figure)
    pixels, size = canvas.print_to_buffer()  # type: ignore[no-untyped-call]
    image = Image.frombytes("RGBA", size, pixels).convert("RGB")
    png = io.BytesIO()
    image.quantize(128).save(png, "PNG")
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def page_path(out: str | Path) -> Path:
    """Checked before any work. The suffix keeps a slip from overwriting a file of draws."""
    path = Path(out).expanduser()
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path} is not named as a web page. Give a name that ends in .html.")
    if not path.parent.is_dir():
        raise InputError(f"There is no folder {path.parent}. Create it, or write somewhere else.")
    return path
