"""Fitted motion models, each with its model card."""
