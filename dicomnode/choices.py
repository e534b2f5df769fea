"""The names of methods that a setting chooses among. They stand apart so that reading a setting imports no numerics."""

from typing import Literal

Sampler = Literal["hmc", "laplace", "random-walk"]
# `field` and `image` are L1 terms. `image-gan` judges the phase, and `joint-gan` the field's magnitude too.
Loss = Literal["field+joint-gan", "field+image-gan", "image+image-gan", "joint-gan", "field", "image"]
