"""Java object streams (Java Object Serialization Specification, chapter 6). No class is ever instantiated.

A stream assigns each value a handle in order of appearance, and later references use that handle. This
package keeps the bytes with the positions of all handles and references, and decodes values on demand. An
edited stream consists of spans of the original with renumbered references.
"""
