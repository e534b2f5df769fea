"""Grids, volumes, transforms and structures. Positions are patient (LPS) mm; arrays are (z, y, x)."""
