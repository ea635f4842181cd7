"""Limits on a project's content, which bound time and memory. Each is well above the size of real projects."""

MAX_PROJECT_BYTES = 512 * 2**20  # about 150,000 entries
MAX_DATA_BYTES = 4 * 2**30 - 1  # positions in a data file are kept as 32-bit numbers
MAX_OBJECTS = 5_000_000
MAX_ANNOTATIONS = 200_000
MAX_NESTING = 100
MAX_IRREGULAR_VALUES = 20_000_000  # in a file, outside the runs of objects that share a layout
MAX_DECODED_VALUES = 500_000  # in one object; an array of numbers is one value
MAX_EXPANSION = 20  # decoded size of shared names and shapes, as a multiple of the file size
