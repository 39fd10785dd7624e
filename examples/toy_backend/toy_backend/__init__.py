"""The half that every opdrift command loads. It must not import torch."""

from opdrift.backend import Target

TARGETS = (
    Target(
        name="toy",
        precisions=("fp32",),
        executed_on="toy simulator",
        backend="toy_backend.backend:Toy",
        delegate="ToyBackend",
    ),
)
