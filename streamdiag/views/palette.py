"""The colours of chains, the same in a terminal and on a page, and of states in a terminal."""

# After Okabe and Ito: told apart under the common kinds of colour blindness, on white or black.
CHAIN_COLOURS = (
    "#2f8fd8",
    "#e69f00",
    "#00a97b",
    "#cc79a7",
    "#d55e00",
    "#56c4e9",
    "#8f7ee6",
    "#a3a32b",
)

# The terminal's own colours, so that light and dark backgrounds both work.
GOOD, WARN, BAD, ACCENT, QUIET = "green", "yellow", "red", "cyan", "dim"

# The sign and the colour of each state of a run and each phase of a chain.
STATES = {
    "waiting": ("○", QUIET),
    "warmup": ("◌", ACCENT),
    "sampling": ("●", ACCENT),
    "idle": ("○", WARN),
    "abandoned": ("○", BAD),
    "newer": ("?", WARN),
    "silent": ("!", BAD),
    "closed": ("■", QUIET),
    "converged": ("✓", GOOD),
    "suspect": ("!", WARN),
    "out_of_budget": ("✗", WARN),
    "stopped": ("■", WARN),
    "ended": ("✗", WARN),
    "failed": ("✗", BAD),
    "damaged": ("✗", BAD),
}
