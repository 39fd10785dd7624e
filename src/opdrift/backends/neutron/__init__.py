"""NXP's Neutron backend: its IR on LiteRT, and with NXP's SDK also the compiled model on NSYS."""

from opdrift.backends.target import Target

TARGETS = (
    Target(
        name="neutron-ir",
        precisions=("int8",),
        executed_on="LiteRT reference kernels (Neutron IR)",
        backend="opdrift.backends.neutron.backend:IrBackend",
        extra="neutron",
        modules=("ai_edge_litert",),
        packages=("ai-edge-litert",),
        notes=("NXP's compiler and NPU were not involved: this checks the IR that the compiler would be given.",),
    ),
)
