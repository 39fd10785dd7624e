"""NXP's Neutron backend: its IR on LiteRT, and with NXP's SDK also the compiled model on NSYS."""

from opdrift.backend import Target
from opdrift.backends.neutron import sdk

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
        delegate="NeutronBackend",
    ),
    Target(
        name="neutron",
        precisions=("int8",),
        executed_on="LiteRT reference kernels (Neutron IR), with the outputs on NSYS",
        backend="opdrift.backends.neutron.backend:SdkBackend",
        extra="neutron",
        modules=("ai_edge_litert",),
        packages=("ai-edge-litert", "eiq_neutron_sdk", "eiq_nsys"),
        notes=("This target is untested on NXP's own SDK and hardware: opdrift's tests use stand-ins for them.",),
        # A worker of its own, since the kernels that it loads would change what other backends can write.
        environment=lambda: {"OPDRIFT_WORKER": "neutron"},
        lacks=sdk.lacks,
    ),
)
