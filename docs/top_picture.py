"""Photograph `streamdiag top` watching the demo: python -m docs.top_picture (needs tmux)."""

import os
import shlex
import subprocess
import time
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from rich.console import Console
from rich.style import Style
from rich.terminal_theme import TerminalTheme
from rich.text import Text

import streamdiag as sd
from benchmarks.harness import support, temporary_home

COMMAND = support.COMMAND
COLUMNS, ROWS = 132, 38
CELL_WIDTH, CELL_HEIGHT, MARGIN = 12, 23, 16
FONTS = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
_NORMAL = "1b1f27 ef6b73 8fd46a f0b95b 61afef c678dd 56c2d2 d5dae3"
_BRIGHT = "566072 ef6b73 8fd46a f0b95b 61afef c678dd 56c2d2 ffffff"
THEME = TerminalTheme(
    (18, 21, 28),
    (213, 218, 227),
    *([tuple(bytes.fromhex(code)) for code in codes.split()] for codes in (_NORMAL, _BRIGHT)),
)


def paint(screen: str, path: Path) -> None:
    """Draw a terminal's text and colours cell by cell."""
    size = (COLUMNS * CELL_WIDTH + 2 * MARGIN, ROWS * CELL_HEIGHT + 2 * MARGIN)
    image = Image.new("RGB", size, THEME.background_color)
    pen, console = ImageDraw.Draw(image), Console()
    faces = ("DejaVuSansMono", "DejaVuSansMono-Bold", "DejaVuSans")
    plain, bold, braille = (ImageFont.truetype(FONTS / f"{face}.ttf", 20) for face in faces)
    for row, line in enumerate(Text.from_ansi(screen).split()):
        for column, character in enumerate(line.plain):
            style: Style = line.get_style_at_offset(console, column)
            ink = style.color.get_truecolor(THEME) if style.color else THEME.foreground_color
            ink = tuple(int(part * 0.6) for part in ink) if style.dim else ink
            x, y = MARGIN + column * CELL_WIDTH, MARGIN + row * CELL_HEIGHT
            if style.reverse:
                pen.rectangle((x, y, x + CELL_WIDTH, y + CELL_HEIGHT), ink)
                ink = THEME.background_color
            font = braille if "⠀" <= character <= "⣿" else bold if style.bold else plain
            pen.text((x, y), character, ink, font)
    image.quantize(256).save(path, optimize=True)


def warm_up() -> None:
    """Simulate a warm-up in which chain 2 is caught where it needs tiny steps."""
    rng = np.random.default_rng(1)
    names = ["lp__", "stepsize__", "treedepth__", "n_leapfrog__", "divergent__", "mu"]
    run = sd.start("simulated", names)
    for chain, length in enumerate((940, 880, 270, 1000)):
        draw, is_caught = np.arange(length), chain == 2
        density = -50 - rng.gamma(5, size=length) - 300 * 0.9**draw - (25 if is_caught else 0)
        step = rng.lognormal(-6 if is_caught else -1, 0.2 + 8 / (draw + 8))
        depth = np.clip(np.ceil(np.log2(3 / step)), 1, 10)
        columns = density, step, depth, 2**depth - 1, rng.random(length) < 0.01, rng.random(length)
        run.chain(chain).extend(np.column_stack(columns), warmup=True)
    run.flush()


def main(folder: Path) -> None:
    os.environ["COLORTERM"] = "truecolor"

    def tmux(*arguments: str) -> str:
        command = ["tmux", "-u", "-f", os.devnull, "-S", folder / "tmux", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def photograph(name: str, *keys: str) -> None:
        tmux("send-keys", *keys)
        time.sleep(2)
        paint(tmux("capture-pane", "-p", "-e"), Path(__file__).with_name(name))

    demo = [*COMMAND, "demo", "--pace", "0.001", "--ess", "1000"]
    with subprocess.Popen(demo, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as sampler:
        tmux("new-session", "-d", f"-x{COLUMNS}", f"-y{ROWS}", shlex.join([*COMMAND, "top"]))
        time.sleep(18)
        photograph("top.png", "Enter")
        photograph("top-parameter.png", "Enter")
        tmux("send-keys", "Left", "Left")
        warm_up()
        time.sleep(2)
        photograph("top-warmup.png", "g", "Enter")
        tmux("kill-server")
        subprocess.run([*COMMAND, "stop", "demo"], stdout=subprocess.DEVNULL)
        sampler.wait()


if __name__ == "__main__":
    with temporary_home() as home:
        main(home)
