"""A stand-in for OMERO.server: real Ice servants on loopback over TLS, which unmodified clients log in to.

It follows the server's source where slidegrade depends on it, but it is not the server: it has no Hibernate,
PostgreSQL or Bio-Formats. `python -m tests.omero_standin` runs it as a separate process.
"""
