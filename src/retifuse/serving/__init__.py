"""The web page, the HTTP API and the DICOM node."""
