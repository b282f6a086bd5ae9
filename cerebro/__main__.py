"""For `python -m cerebro`, and for spark-submit, which needs a file."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Run as a file, this folder leads the path, and its `keras` would hide the real one.
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]

    from cerebro.cli.main import main

    sys.exit(main())
