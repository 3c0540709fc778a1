"""Self-contained HTML pages: escaped templates, with figures embedded as images."""

import base64
import contextlib
import hashlib
import io
import secrets
import shutil
from importlib import resources
from pathlib import Path

import numpy as np

from streamdiag.model.errors import InputError, needing
from streamdiag.model.text import number, plural, printable

with needing("plot"):
    import jinja2
    from markupsafe import Markup
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from PIL import Image

DPI = 120
_NEARLY_WHITE = 248

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("streamdiag.views"),
    autoescape=True,
    finalize=lambda value: printable(value) if type(value) is str else value,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(number=number, plural=plural)
_script = resources.files("streamdiag.views").joinpath("templates/reload.js").read_text()
_hash = base64.b64encode(hashlib.sha256(_script.encode()).digest()).decode()
# A page's policy allows this one script, by its hash.
_templates.globals["reload_script"] = {"text": Markup(_script), "hash": f"sha256-{_hash}"}


def render(template: str, **values: object) -> bytes:
    return _templates.get_template(template).render(values).encode()


def image_address(figure: Figure) -> str:
    """The figure as a `data:` address."""
    figure.set_dpi(DPI)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()  # type: ignore[no-untyped-call]
    return canvas_address(canvas)


def canvas_address(canvas: FigureCanvasAgg) -> str:
    """What has been drawn, as a 128-colour PNG: a third the size of a full one, and as good."""
    pixels = np.asarray(canvas.buffer_rgba())  # type: ignore[no-untyped-call]
    image = Image.fromarray(pixels).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE)
    # That method is the quickest by far, but gives the background a tint.
    palette = np.reshape(image.getpalette() or [], (-1, 3))
    palette[palette.min(axis=1) >= _NEARLY_WHITE] = 255
    image.putpalette(palette.ravel().tolist())
    image.save(png := io.BytesIO(), "PNG", compress_level=3)
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def replace_file(path: Path, content: bytes) -> None:
    """In one step, so that no reader sees a part. Permissions are as if it were overwritten."""
    path = path.resolve()
    draft = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with draft.open("wb") as file:
            with contextlib.suppress(OSError):  # it is new, or its file system has no modes
                shutil.copymode(path, draft)  # before any content, which may be private
            file.write(content)
        draft.replace(path)
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def page_path(out: str | Path) -> Path:
    """Checked before any work. The suffix guards against overwriting a file of draws."""
    path = Path(out).expanduser()
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path} is not named as a web page. Give a name that ends in .html.")
    if not path.parent.is_dir():
        raise InputError(f"There is no folder {path.parent}. Create it, or write somewhere else.")
    return path
