"""A DICOM node for radiotherapy. Research software, not a cleared medical device."""

__version__ = "0.8.0"
