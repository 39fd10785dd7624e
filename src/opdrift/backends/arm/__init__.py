"""Arm's backends, which all lower through TOSA."""

from opdrift.backend import Option, Target
from opdrift.backends.arm import vulkan

_TOSA_MODULES = ("tosa_reference_model", "tosa_serializer", "tosa")
_COMMAND_LINE = "opdrift.backends.arm.command_line:ArmCommandLine"
_ETHOS_U = {"u55": (32, 64, 128, 256), "u65": (256, 512), "u85": (128, 256, 512, 1024, 2048)}

DEBUG_MODE = Option(
    "enable_debug_mode",
    "Arm: write each TOSA operator's record beside the flatbuffer (json) or into it (tosa)",
    choices=("json", "tosa"),
    debug=True,
)
SPECIFICATION = Option(
    "tosa_spec",
    "tosa: the specification, such as TOSA-1.1+INT (default: by the precision)",
    public=r"TOSA-[\d.]+(\+(INT|FP|int16|int4|bf16|u55|cf))*",
)
VELA_OPTIONS = (
    Option(
        "system_config",
        "Ethos-U: a System_Config section of Vela's configuration",
        public=r"Ethos_U\d\d_(SYS_(DRAM|Flash)_)?(Low|Mid|High)(_End)?(_Embedded)?",
    ),
    Option(
        "memory_mode",
        "Ethos-U: a Memory_Mode section of Vela's configuration",
        public=r"Sram_Only|Shared_Sram|Dedicated_Sram(_\d+KB)?",
    ),
    Option("config", "Ethos-U: Vela's configuration file (default: Arm/vela.ini)"),
)

TARGETS = (
    Target(
        name="tosa",
        precisions=("int8", "fp32", "16a8w"),
        executed_on="TOSA reference model",
        backend="opdrift.backends.arm.backend:TosaBackend",
        extra="tosa",
        modules=_TOSA_MODULES,
        packages=("tosa-tools",),
        options=(DEBUG_MODE, SPECIFICATION),
        delegate="TOSABackend",
        command_line=_COMMAND_LINE,
    ),
    *(
        Target(
            name=f"ethos-{family}-{macs}",
            precisions=("int8", "16a8w"),
            executed_on="TOSA reference model (not an NPU)",
            backend="opdrift.backends.arm.ethos_u:EthosUBackend",
            extra="ethos-u",
            modules=(*_TOSA_MODULES, "ethosu"),
            packages=("tosa-tools", "ethos-u-vela"),
            options=(DEBUG_MODE, *VELA_OPTIONS),
            delegate="EthosUBackend",
            command_line=_COMMAND_LINE,
            notes=("The numbers come from the TOSA given to Vela, not from an NPU. The command stream was not run.",),
        )
        for family, sizes in _ETHOS_U.items()
        for macs in sizes
    ),
    Target(
        name="vgf",
        precisions=("int8", "fp32", "16a8w"),
        executed_on="Vulkan ML emulation layers (lavapipe)",
        backend="opdrift.backends.arm.vgf:VgfBackend",
        extra="vgf",
        modules=("tosa_serializer", "tosa", "model_converter", "emulation_layer", "scenario_runner", "vgf_lib"),
        packages=(
            "tosa-tools",
            "ai-ml-sdk-model-converter",
            "ai-ml-emulation-layer-for-vulkan",
            "ai-ml-sdk-scenario-runner",
        ),
        options=(DEBUG_MODE,),
        environment=vulkan.converter,
        lacks_to_run=vulkan.lacks,
        delegate="VgfBackend",
        command_line=_COMMAND_LINE,
    ),
)
