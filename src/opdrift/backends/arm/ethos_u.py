"""Ethos-U: Vela compiles each partition, and the reference model runs the TOSA that Vela was given."""

import configparser
import math
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ethosu.vela import architecture_features
from ethosu.vela.errors import VelaError
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from torch.export import ExportedProgram

from opdrift.backend import BadInput, Interior
from opdrift.backend.cli import one_line
from opdrift.backend.hints import OnCompiled, Partition, Recipe, Site
from opdrift.backends.arm import TARGETS, internals, vela
from opdrift.backends.arm.backend import TosaBackend
from opdrift.backends.arm.interior import compiled

_ARMS_CONFIG = "Arm/vela.ini"
# Arm's compiler holds the default U55 system to the SRAM of its test platform, Corstone-300.
_CORSTONE_300 = ("Ethos_U55_High_End_Embedded", "Shared_Sram", _ARMS_CONFIG)
_CORSTONE_300_SCRATCH = 2 << 20
_DEDICATED_POOL = 64 << 20
_OUT_OF_MEMORY = ("scratch arena requires", "Failed to allocate tensors", "exceeds the hardware limit")


class EthosUBackend(TosaBackend):
    deliverables = ()
    takes_bundles = True
    entry = internals.ETHOS_U
    partitioner_class = EthosUPartitioner
    quantizer_class = "EthosUQuantizer"

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._config = recipe.options.get("config", _ARMS_CONFIG)
        defaults = EthosUCompileSpec(
            recipe.target, recipe.options.get("system_config"), recipe.options.get("memory_mode")
        )
        flags = dict(flag.split("=", 1) for flag in defaults.compiler_flags)
        self._system, self._memory = flags["--system-config"], flags["--memory-mode"]
        self._file = _config_file(self._config)
        self._refuse_unless_valid()
        self._given_to_vela: dict[bytes, bytes] = {}

    @classmethod
    def recognized(cls, compile_specs: Mapping[str, bytes], guess: Recipe) -> Recipe:
        found = re.search(rb"--accelerator-config=([\w-]+)", b" ".join(compile_specs.values()))
        known = found and any(target.name == found[1].decode() for target in TARGETS)
        return replace(guess, target=found[1].decode()) if found and known else guess

    def compile_spec(self) -> Any:
        capped = self.as_upstream and (self._system, self._memory, self._config) == _CORSTONE_300
        return EthosUCompileSpec(
            self.recipe.target,
            self._system,
            self._memory,
            config_ini=self._config_ini,
            **internals.scratch_limit(EthosUCompileSpec, _CORSTONE_300_SCRATCH if capped else None),
        )

    def lower(self, programs: dict[str, ExportedProgram]) -> Any:
        try:
            return super().lower(programs)
        except RuntimeError as error:
            if not any(sign in str(error) for sign in _OUT_OF_MEMORY):
                raise
            reason = str(error).partition(" Reduce ")[0].strip().rstrip(".")
            raise BadInput(
                f"The model does not fit {self.recipe.target} with {self._system} and {self._memory}: {reason}. "
                "Choose another --system_config, --memory_mode or --config, or make the model smaller."
            ) from None

    @property
    def _config_ini(self) -> str:
        return self._config if self._config == _ARMS_CONFIG else str(self._file)

    def compiled_further(self, tosa: bytes, partition: Partition) -> bytes:
        return internals.to_command_stream(tosa, partition.compile_specs)

    def probe_room(self, partition: Partition) -> tuple[float, float]:
        """A delegate's outputs lie in its scratch memory, which Arm's runner takes from a pool of fixed size."""
        from executorch.backends.arm.scripts.get_ethosu_scratch_from_pte import get_scratch_size_from_delegate

        dedicated = any(b"--memory-mode=Dedicated_Sram" in value for _, value in partition.compile_specs)
        pool = _DEDICATED_POOL if dedicated else _CORSTONE_300_SCRATCH
        # A model that needs more by itself runs on some larger pool.
        room = pool - (get_scratch_size_from_delegate(partition.blob) or 0)
        return room if room > 0 else pool, math.inf

    def partitioner_lines(self) -> str:
        file = self._config_ini
        spec = f"EthosUCompileSpec({self.recipe.target!r}, {self._system!r}, {self._memory!r}, config_ini={file!r})"
        imports = "from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner"
        return f"{imports}\npartitioner = EthosUPartitioner({spec})"

    def watch(self, on_compiled: OnCompiled) -> AbstractContextManager[Any]:
        def remembered(blob: bytes, interior: Interior) -> Interior:
            self._given_to_vela[blob] = interior.detail.tosa
            return interior

        return super().watch(lambda blob, describe: on_compiled(blob, lambda: remembered(blob, describe())))

    def tosa(self, partition: Partition) -> bytes:
        # A check that compares only boundaries drops the interior, and a command stream cannot be run.
        known = None if partition.interior else self._given_to_vela.get(partition.blob)
        return known or super().tosa(partition)

    def artifacts(self, partition: Partition, sites: Mapping[str, Site] | None = None) -> Mapping[str, bytes]:
        if partition.interior is None:
            return {".bin": partition.blob}
        files = {suffix: data for suffix, data in compiled(partition).vela_files.items() if suffix != vela.DATABASE}
        return {**super().artifacts(partition, sites), **files}

    def _refuse_unless_valid(self) -> None:
        # Vela itself takes another family's system, and estimates for hardware that does not exist.
        if (family := re.match(r"Ethos_(U\d\d)_", self._system)) and family[1].lower() not in self.recipe.target:
            raise BadInput(
                f"{self._system} is a system for Ethos-{family[1]}, and does not fit {self.recipe.target}. "
                "Choose another --system_config, or leave it out."
            )
        sections = configparser.ConfigParser()
        try:
            sections.read_string(self._file.read_text(encoding="utf-8"), str(self._file))
            for flag, kind, name in (
                ("--system_config", "System_Config.", self._system),
                ("--memory_mode", "Memory_Mode.", self._memory),
            ):
                if not sections.has_section(kind + name):
                    names = [section.removeprefix(kind) for section in sections if section.startswith(kind)]
                    way_out = f"Give {flag} one of {', '.join(names)}." if names else "Add it, or change --config."
                    raise BadInput(f"{self._config}: has no section [{kind}{name}]. {way_out}")
            architecture_features.ArchitectureFeatures(
                vela_config_files=[str(self._file)],
                accelerator_config=self.recipe.target,
                system_config=self._system,
                memory_mode=self._memory,
                max_blockdep=architecture_features.ArchitectureFeatures.MAX_BLOCKDEP,
                verbose_config=False,
                arena_cache_size=None,
            )
        except (VelaError, configparser.Error, OSError, ValueError, KeyError) as error:
            reason = getattr(error, "data", one_line(error)).removeprefix("Error: ").rstrip(".")
            raise BadInput(
                f"{self._config}: Vela cannot use {self._system} and {self._memory} for {self.recipe.target}: "
                f"{reason}. Correct the file, or choose another --system_config or --memory_mode."
            ) from None


def _config_file(name: str) -> Path:
    """Vela's own files go by `<vendor>/<file>.ini`. Anything else is a path."""
    for path in (Path(architecture_features.CONFIG_FILES_PATH, name), Path(name)):
        if path.suffix == ".ini" and path.is_file() and not (name.startswith(".") and path != Path(name)):
            return path.absolute()
    raise BadInput(f"{name}: no such Vela configuration. Give --config an .ini file, or leave it out.")
