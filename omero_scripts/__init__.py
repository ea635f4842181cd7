"""Scripts for OMERO's script menu; each is one file that needs only omero-py."""
