"""Writes rings.csv beside this file: made-up points on three noisy rings."""

from pathlib import Path

import numpy as np
import pandas as pd

rng = np.random.default_rng(0)
ring, angle = rng.integers(0, 3, 2000), rng.uniform(0, 2 * np.pi, 2000)
radius = 1 + ring + rng.normal(0, 0.2, 2000)
names = np.array(["inner", "middle", "outer"])[ring]
table = pd.DataFrame({"x": radius * np.cos(angle), "y": radius * np.sin(angle), "ring": names})
table.to_csv(Path(__file__).with_name("rings.csv"), index=False)
