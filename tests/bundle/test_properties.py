"""What must hold for any layout, grid, text and bundle."""

import io
import math
import tempfile
import zipfile
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.ao.quantization.fx._decomposed
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from stories import RELEASED

import opdrift
from opdrift import BadInput, bundle
from opdrift.bundle import gathered, staging
from opdrift.bundle.data import text
from opdrift.core.recipe import Reading
from opdrift.core.report import Measure
from opdrift.driver import finishing, packing
from opdrift.engine.graph.ir import TensorSpec
from opdrift.engine.graph.layout import Layout
from opdrift.engine.graph.quantization import Grid
from opdrift.engine.load.input_files import Slot
from opdrift.engine.load.samples import Samples, Signature

quick = settings(derandomize=True, database=None, deadline=None, max_examples=100)
OLD = opdrift.load(RELEASED / "bundle")


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def samples_of(path, like, order=None, reading=Reading()):  # noqa: B008
    spec = TensorSpec(tuple(like.shape), like.dtype, tuple(order or range(like.dim())))
    return [sample for (sample,) in Samples(Signature((like,), (Slot("x", spec),)), path, reading=reading)]


@st.composite
def rearrangements(draw, tensor=None):
    """A tensor, a layout for it, and what the same steps make of it in PyTorch."""
    if tensor is None:
        shape = draw(arrays.array_shapes(min_dims=0, max_dims=4, max_side=4))
        tensor = torch.arange(math.prod(shape)).reshape(shape)
    layout, result = Layout(tuple(tensor.shape)), tensor
    for _ in range(draw(st.integers(0, 5))):
        if draw(st.booleans()):
            rank = result.dim()
            dims = tuple(axis - rank * draw(st.booleans()) for axis in draw(st.permutations(range(rank))))
            layout, result = layout.permute(dims), result.permute(dims)
        else:
            sizes = [result.numel()]
            for _ in range(draw(st.integers(0, 3))):
                factor = draw(st.sampled_from([n for n in range(1, sizes[-1] + 1) if sizes[-1] % n == 0]))
                sizes[-1:] = [factor, sizes[-1] // factor]
            layout, result = layout.reshape(tuple(sizes)), result.reshape(sizes)
    return tensor, layout, result


class TestLayouts:
    @quick
    @given(rearrangements())
    def test_a_layout_does_what_its_steps_do_and_its_inverse_undoes_it(self, drawn):
        tensor, layout, result = drawn
        assert torch.equal(layout.apply(tensor), result) and layout.result == result.shape
        assert torch.equal(layout.inverse().apply(result), tensor)
        assert layout.keeps_order() == torch.equal(result.flatten(), tensor.flatten())

    @quick
    @given(st.data())
    def test_two_layouts_compose(self, data):
        tensor, first, between = data.draw(rearrangements())
        _, second, result = data.draw(rearrangements(between))
        assert torch.equal(first.then(second).apply(tensor), result)

    @quick
    @given(arrays.array_shapes(min_dims=4, max_dims=5, max_side=4), st.integers(1, 3), st.data())
    def test_channels_last_files_give_the_inputs_values_and_strides(self, shape, count, data):
        stack = torch.arange(count * math.prod(shape), dtype=torch.float32).reshape(count, *shape)
        order = data.draw(st.permutations(range(len(shape))))
        with scratch() as folder:
            np.save(folder / "a.npy", stored := stack.movedim(2, -1).numpy())
            (folder / "a.raw").write_bytes(stored.tobytes())
            for name in ("a.npy", "a.raw"):
                found = samples_of(folder / name, stack[0], order, Reading("nhwc", "float32"))
                assert torch.equal(torch.stack(found), stack) and found[0].permute(order).is_contiguous()


@st.composite
def grids(draw):
    dtype = draw(st.sampled_from([torch.int8, torch.uint8, torch.int16, torch.uint16]))
    low, high = torch.iinfo(dtype).min + draw(st.booleans()), torch.iinfo(dtype).max
    return Grid(draw(st.floats(2**-20, 2**10, width=32)), draw(st.integers(low, high)), low, high), dtype


class TestQuantization:
    @quick
    @given(grids(), arrays.arrays("float32", 16, elements=st.floats(-(2**17), 2**17, width=32)))
    def test_a_grid_rounds_as_pytorch_does(self, drawn, steps):
        grid, dtype = drawn
        values = torch.cat([torch.from_numpy(steps), torch.arange(-8, 8) + 0.5]) * grid.scale
        parameters = (grid.scale, grid.zero_point, grid.low, grid.high, dtype)
        integers = torch.ops.quantized_decomposed.quantize_per_tensor(values, *parameters)
        expected = torch.ops.quantized_decomposed.dequantize_per_tensor(integers, *parameters)
        assert torch.equal(grid.snap(values), expected) and torch.equal(grid.dequantize(integers), expected)
        assert grid.bits == dtype.itemsize * 8

    @quick
    @given(grids(), st.floats(0, 1))
    def test_inside_its_range_a_grid_is_off_by_half_a_step_and_keeps_its_own_values(self, drawn, share):
        grid, (low, high) = drawn[0], drawn[0].range
        value = torch.tensor(low + share * (high - low))
        snapped = grid.snap(value)
        assert abs(snapped - value) <= 0.51 * grid.scale and grid.snap(snapped) == snapped

    @quick
    @given(
        arrays.arrays(arrays.integer_dtypes(endianness="=") | arrays.unsigned_integer_dtypes(endianness="="), (2, 4))
    )
    def test_differences_of_integers_never_wrap(self, pair):
        assert gathered.difference(*pair).tolist() == [abs(a - b) for a, b in zip(*pair.tolist(), strict=True)]


DTYPES = st.sampled_from(["float16", "float32", "float64", "int8", "uint8", "int32", "int64", "bool"])


class TestText:
    @quick
    @given(arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, max_dims=3)))
    def test_gathered_files_and_their_twins_read_back_exactly(self, array):
        with scratch() as folder:
            gathered.leave(folder / gathered.TEST, ["0.bin"], [array])
            gathered.complete(folder)
            for name in ("0.bin", "0.txt"):
                (found,) = samples_of(folder / gathered.TEST / name, torch.from_numpy(array))
                np.testing.assert_array_equal(found.numpy(), array, strict=True)

    @quick
    @given(
        arrays.arrays("float32", arrays.array_shapes(min_dims=2, max_dims=2)),
        st.sampled_from([",", ", ", ";", "\t", " ", "   ", "|"]),
        st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
        st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
        st.lists(st.sampled_from(["", "# 1 2 3", "Gerät B", "Run 3 of 2024", "inference run 2"]), max_size=2),
    )
    def test_a_table_reads_alike_however_it_was_saved(self, table, separator, end, encoding, titles):
        rows = [separator.join(f"{value:.9e}" for value in row) for row in table]
        with scratch() as folder:
            (folder / "a.csv").write_bytes(end.join([*titles, *rows]).encode(encoding))
            found = samples_of(folder / "a.csv", torch.from_numpy(table[0]))
        np.testing.assert_array_equal(torch.stack(found).numpy(), table)

    @quick
    @given(arrays.arrays(st.sampled_from(["int32", "bool"]), arrays.array_shapes(max_dims=4, max_side=3)), st.data())
    def test_a_printed_tensor_reads_back(self, array, data):
        printed = data.draw(st.sampled_from([str(array), repr(array), str(array.tolist()), str(torch.tensor(array))]))
        with scratch() as folder:
            (folder / "a.txt").write_text(printed)
            (found,) = samples_of(folder / "a.txt", torch.from_numpy(array))
        assert np.array_equal(found.numpy(), array)

    @settings(quick, max_examples=400)
    @given(st.text('012.,;e-\t \n"[]#a\0') | st.binary())
    def test_any_text_gives_numbers_or_a_message_that_names_the_file(self, content):
        with scratch() as folder:
            (folder / "a.txt").write_bytes(content.encode() if isinstance(content, str) else content)
            try:
                assert text.read(folder / "a.txt").values.size
            except BadInput as error:
                assert str(error).startswith(str(folder / "a.txt"))


class TestBundles:
    @settings(quick, max_examples=10)
    @given(st.text(), st.text(), st.floats(allow_nan=False, allow_infinity=False))
    def test_a_report_comes_back_from_its_folder_and_its_zip(self, name, sentence, figure):
        finding = replace(OLD.findings[0], summary=sentence, module=name, tensors=None, reproducer=None)
        report = replace(OLD, model=name, findings=(finding,), notes=(sentence,), measures=(Measure(name, figure),))
        with scratch() as folder:
            with staging.staged(folder / "out") as staged:
                report = finishing.finish(staged, report)
            packing.pack(folder / "out", folder / "out.zip")
            assert opdrift.load(folder / "out") == opdrift.load(folder / "out.zip") == report

    @settings(quick, max_examples=300)
    @given(st.data(), st.booleans())
    def test_a_damaged_zip_gives_the_same_report_or_a_message(self, data, cut):
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr(zipfile.ZipInfo(bundle.REPORT), bundle.encode(OLD), zipfile.ZIP_DEFLATED)
        content = bytearray(buffer.getvalue())
        place = data.draw(st.integers(-120, 60))  # the headers at both ends
        content[place] ^= data.draw(st.integers(1, 255))
        with scratch() as folder, suppress(BadInput):
            (folder / "a.zip").write_bytes(content[:place] if cut else content)
            assert opdrift.load(folder / "a.zip") == OLD

    @quick
    @given(st.lists(st.sampled_from(["..", ".", "", "bundle", "link", "secret"]), max_size=4), st.sampled_from("/\\"))
    def test_no_name_leads_out_of_a_bundle(self, parts, separator):
        with scratch() as folder, suppress(BadInput):
            (folder / "bundle").mkdir()
            (folder / "bundle/link").symlink_to(folder)
            (folder / "secret").write_text("outside")
            (folder / "bundle/secret").write_text("inside")
            assert bundle.Bundle(folder / "bundle").read(separator.join([*parts, "secret"])) == b"inside"
