"""Figures, the HTML report, and the result folder that holds them."""
