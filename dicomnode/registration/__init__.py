"""Rigid and elastic registration, and the posterior over deformations."""
