"""The fault campaign. It also runs without pytest, so it must find the NumPy framework itself."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "frameworks"))
