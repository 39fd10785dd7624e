"""What one export script does, drawn from a seed."""

import random
from dataclasses import dataclass, replace

BACKENDS = {"portable": 3, "xnnpack": 5, "tosa": 3, "qnn": 1}
FAULTY = 0.55


@dataclass(frozen=True)
class Choices:
    seed: int
    backend: str
    images: bool
    """A convolutional model with a batch norm, and else one of linear layers."""
    activation: str
    quantization: str = "none"
    """`none`, `ptq`, `qat`, or the bits of `quantize_`: `int8` or `int4`."""
    switched: bool = False
    """Whether it is exported for training, and moved to eval afterwards."""
    state: str = "none"
    """How a buffer is written: `none`, `copy`, `inplace` or `delay`."""
    initial: float = 0.0
    initialized: bool = False
    methods: str = "one"
    """`one`, `adapters` with weights of their own, or a second method that shares the buffer: `reset` or `peek`."""
    shared: bool = True
    data_file: bool = False
    dynamic: bool = False
    channels_last: bool = False
    module_api: bool = False
    calls: int = 0
    """How often the script itself runs the .pte."""
    fault: str = "none"
    """What was put in to make it wrong. Only plain ExecuTorch says whether it is."""


def drawn(seed: int, backends: dict[str, int] = BACKENDS) -> Choices:
    draw = random.Random(seed)

    def chance(share: float) -> bool:
        return draw.random() < share

    (backend,) = draw.choices(list(backends), list(backends.values()))
    on_cpu, images = backend in ("portable", "xnnpack"), chance(0.45)
    ways = ["none", "none", *["ptq"] * 2 * (backend != "portable")]
    ways += (["qat"] * 2 if images else ["int8", "int4", "int4"]) if backend == "xnnpack" else []
    quantization = draw.choice(ways)
    state = draw.choice(["copy", "inplace", "delay"]) if quantization != "qat" and chance(0.4) else "none"
    if backend == "tosa" and quantization == "ptq" and state == "inplace":
        state = "copy"  # the other is a fault, and drawn as one
    several = on_cpu and quantization == "none" and chance(0.55)
    methods = (draw.choice(["reset", "peek"]) if state != "none" else "adapters") if several else "one"
    initial = draw.choice([0.0, 1.5]) if state != "none" and on_cpu and methods == "one" else 0.0
    choices = Choices(
        seed,
        backend,
        images,
        draw.choice(["relu", "sigmoid", "tanh"]),
        quantization,
        switched=images and on_cpu and (quantization, state, methods) == ("none", "none", "one") and chance(0.6),
        state=state,
        initial=initial,
        initialized=bool(initial) and quantization == "none",
        methods=methods,
        data_file=on_cpu and chance(0.3),
        dynamic=on_cpu and state == "none" and quantization != "qat" and chance(0.4),
        channels_last=images and backend != "tosa" and state == "none" and chance(0.3),
        module_api=methods in ("one", "adapters") and chance(0.3),
        calls=draw.choice([0, 1, 4, 12]) if backend != "tosa" else 0,
    )
    choices = choices if choices.initialized else replace(choices, initial=0.0)
    return _with_fault(choices, draw) if chance(FAULTY) else choices


def _with_fault(own: Choices, draw: random.Random) -> Choices:
    stateful, floats, on_cpu = own.state != "none", own.quantization == "none", own.backend in ("portable", "xnnpack")
    # The first two fit any script, so the others are drawn more often.
    common = {"wrong-operator": own.backend != "qnn", "no-kernel": own.backend != "tosa"}
    particular = {
        "late-call": floats and own.calls > 1 and own.backend != "qnn",
        "clipping": own.quantization == "ptq" and own.calls > 1,
        "zero-start": stateful and own.backend != "tosa" and own.methods == "one",
        "lost-write": stateful and own.backend == "tosa" and own.quantization == "ptq",
        "unshared": own.methods in ("reset", "peek"),
        "lost-reset": own.methods == "reset",
        "same-names": own.methods == "adapters" and own.backend == "portable",
        "eps": own.quantization == "qat" or own.switched,
        "outliers": own.quantization == "int4",
        "frozen-axis": own.dynamic and on_cpu,
    }
    weights = {name: 1 for name, fits in common.items() if fits} | {
        name: 4 for name, fits in particular.items() if fits
    }
    (fault,) = draw.choices(list(weights), list(weights.values()))
    changes = {
        "late-call": {"activation": "relu"},
        "clipping": {"activation": "relu"},
        "zero-start": {"initial": 1.5, "initialized": False},
        "lost-write": {"state": "inplace"},
        "unshared": {"shared": False},
        "same-names": {"data_file": True},
    }
    return replace(own, fault=fault, **changes.get(fault, {}))
