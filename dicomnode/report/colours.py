"""Okabe and Ito's colours, which are told apart with any colour vision."""

BLUE, ORANGE, GREEN, VERMILION = "#0072b2", "#e69f00", "#009e73", "#d55e00"
PINK, SKY, YELLOW, BLACK = "#cc79a7", "#56b4e9", "#f0e442", "#000000"
PALE_BLUE, PALE_ORANGE, GREY = "#a9cfe5", "#fbeccc", "#b8b8b8"
# The edge and the ground of each level of a verdict. Its words say the same.
LEVELS = {
    "alert": (VERMILION, "#fbe0cc"),
    "caution": (ORANGE, "#fff4d6"),
    "clear": (BLUE, "#e2f0f8"),
    "note": ("#888888", "#f1f1f1"),
}
