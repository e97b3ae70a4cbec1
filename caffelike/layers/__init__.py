"""The layer types, by family. Importing a family registers its types."""

from caffelike.layers import (  # noqa: F401
    activations,
    arithmetic,
    classifying,
    combining,
    convolution,
    dense,
    hdf5,
    losses,
    normalization,
    pooling,
    python,
    readers,
    recurrent,
    selecting,
    shaping,
    sources,
)
