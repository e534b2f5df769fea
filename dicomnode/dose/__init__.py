"""Dose-volume histograms, counting fractions, and accumulating dose."""
