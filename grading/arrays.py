"""Type aliases for the arrays that modules exchange."""

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]  # RGB, channels last
Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Booleans = NDArray[np.bool_]
Integers = NDArray[np.int64]
