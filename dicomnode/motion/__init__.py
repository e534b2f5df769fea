"""Breathing: the lungs, motion models, and the phases that they give."""
