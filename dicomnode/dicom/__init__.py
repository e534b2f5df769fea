"""DICOM datasets to and from our types, and the links that make objects a case."""
