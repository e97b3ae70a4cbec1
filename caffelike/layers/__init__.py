"""The layer types, by family. Importing a family registers its types."""

from caffelike.layers import (  # noqa: F401
    activations,
    combining,
    convolution,
    dense,
    dropout,
    hdf5,
    losses,
    lrn,
    normalization,
    pooling,
    python,
    readers,
    recurrent,
    shaping,
    sources,
)
