"""Chain colours, the same in a terminal and on a page."""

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
