"""The half that runs in opdrift's worker: how to lower, which tensor holds which value, and how to run."""

from executorch.exir import to_edge_transform_and_lower

from opdrift.backend import Backend, Dump, Interior, Tap, hooked, provenance
from toy_backend import accelerator


class Toy(Backend):
    def lower(self, programs):
        partitioner = accelerator.ToyPartitioner(leave_out=self.kept_on_cpu)
        return to_edge_transform_and_lower(programs, partitioner=[partitioner])

    def watch(self, on_compiled):
        def preprocess(original, program, specs):
            result = original(program, specs)
            # The toy compiler names each tensor after its node.
            taps = [Tap(value, node.name) for value, node in provenance.holders(program.graph).items()]
            on_compiled(result.processed_bytes, lambda: Interior(tuple(taps)))
            return result

        return hooked("toy_backend.accelerator:ToyBackend.preprocess", preprocess)

    def open(self, partition, watched):
        def run(inputs):
            outputs, tensors = accelerator.simulate(partition.blob, inputs)
            return Dump(outputs, tensors if watched else {})

        return run
