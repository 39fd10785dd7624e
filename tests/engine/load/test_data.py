"""Photographs, raw files and text read like the clean tensors, or the message names what is ambiguous."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets, transforms

import opdrift
from opdrift import BadInput
from opdrift.bundle import gathered
from opdrift.core.job import Workspace
from opdrift.core.recipe import Reading
from opdrift.driver.reopening import reopened
from opdrift.engine.graph.ir import TensorSpec
from opdrift.engine.load.input_files import Slot
from opdrift.engine.load.samples import Samples, Signature

RANDOM = np.random.default_rng(0)
MAPS = RANDOM.normal(size=(12, 1, 3, 4, 5)).astype("float32")
IDS = np.arange(100, 136).reshape(12, 1, 3)
PIXELS = RANDOM.integers(0, 256, (6, 8, 3), dtype="uint8")
GREY = PIXELS[..., 0]
PLAIN = {"mean": 0, "std": 1}


def slot(*shape, name="x", dtype=torch.float32, dynamic=()):
    return Slot(name, TensorSpec(shape, dtype, tuple(range(len(shape))), frozenset(dynamic)))


MAP, TOKENS = slot(1, 3, 4, 5, name="image"), slot(1, 3, name="ids", dtype=torch.int64)
ROW, PHOTO = slot(1, 3), slot(1, 3, 6, 8)
SENTENCE = slot(1, 4, dtype=torch.int64, dynamic=[1])


def read(path, *slots, **flags):
    """For each input, its samples."""
    signature = Signature(tuple(torch.empty(0) for _ in slots), slots)
    samples = Samples(signature, Path(path), reading=Reading.of(flags))
    found = list(samples)
    assert samples.count() == len(found)
    assert all(value.dtype == s.spec.dtype for sample in found for value, s in zip(sample, slots, strict=True))
    return [[value.numpy() for value in values] for values in zip(*found, strict=True)]


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class TestImages:
    def test_a_folder_of_classes_reads_as_torchvision_reads_it(self):
        for name, size in {"cat/1.JPG": (31, 50), "cat/2.png": (47, 29), "dog/1.jpeg": (20, 20)}.items():
            Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(RANDOM.integers(0, 256, (*size, 3), dtype="uint8")).save(f"photos/{name}")
        mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
        steps = [transforms.Resize(11), transforms.CenterCrop((6, 8)), transforms.ToTensor()]
        folder = datasets.ImageFolder("photos", transforms.Compose([*steps, transforms.Normalize(mean, std)]))
        expected = [image[None] for image, _ in folder]
        for stray in (".DS_Store", "val.txt", "cat/._1.JPG", "cat/1.txt", "dog/Thumbs.db"):
            write(f"photos/{stray}", "junk")
        np.testing.assert_allclose(read("photos", PHOTO, resize=11, mean=mean, std=std)[0], expected, atol=1e-6)

    @pytest.mark.parametrize(
        ("name", "image", "expected"),
        [
            ("grey.png", Image.fromarray(GREY), np.dstack([GREY] * 3)),
            ("deep.png", Image.fromarray(GREY.astype("uint16") * 257), np.dstack([GREY] * 3)),
            ("deep.tif", Image.fromarray((GREY.astype("uint16") * 257).astype(">u2")), np.dstack([GREY] * 3)),
            ("deep.pgm", Image.fromarray(GREY.astype("uint16") * 257), np.dstack([GREY] * 3)),
            ("alpha.png", Image.fromarray(np.dstack([PIXELS, GREY])), PIXELS),
            ("grey_alpha.png", Image.fromarray(PIXELS[..., :2].copy()), np.dstack([GREY] * 3)),
            ("palette.png", Image.fromarray(PIXELS).quantize(256), PIXELS),
            ("cmyk.tif", Image.fromarray(PIXELS).convert("CMYK"), PIXELS),
        ],
    )
    def test_every_mode_gives_the_same_pixels(self, name, image, expected):
        image.save(name)
        np.testing.assert_allclose(read(name, PHOTO, **PLAIN)[0][0][0] * 255, expected.transpose(2, 0, 1), atol=1e-3)

    def test_a_photograph_taken_sideways_stands_upright(self):
        exif = Image.Exif()
        exif[0x0112] = 6
        Image.fromarray(np.rot90(PIXELS)).save("a.png", exif=exif)
        assert np.array_equal(read("a.png", slot(1, 6, 8, 3, dtype=torch.uint8))[0], [[PIXELS]])

    def test_images_fill_batches_and_keep_their_size_on_dynamic_axes(self):
        Path("photos").mkdir()
        for index in range(4):
            Image.fromarray(GREY + index).save(f"photos/{index}.png")
        (batches,) = read("photos", slot(2, 1, 9, 9, dtype=torch.uint8, dynamic=[2, 3]))
        assert np.array_equal(batches, np.reshape([GREY + index for index in range(4)], (2, 2, 1, 6, 8)))

    @pytest.mark.parametrize(
        ("into", "flags", "cause"),
        [
            (PHOTO, {}, "normalization is not known. Give --mean"),
            (slot(1, 3, 4, 4), PLAIN, "6 high and 8 wide.*--resize 4 .*--resize 4x4"),
            (PHOTO, {"resize": 3, **PLAIN}, "3 high and 4 wide after --resize"),
            (PHOTO, {"resize": 10**5, **PLAIN}, "past the limit"),
            (PHOTO, {"mean": (0, 0), "std": 1}, "3 channel"),
            (slot(2, 3, 6, 8), PLAIN, "batch of 1 image"),
            (TOKENS, PLAIN, "is an image, but the input ids"),
        ],
    )
    def test_refusals(self, into, flags, cause):
        Image.fromarray(PIXELS).save("a.png")
        with pytest.raises(BadInput, match=f"^a.png.*{cause}"):
            read("a.png", into, **flags)

    @pytest.mark.parametrize(("kind", "cause"), [("EPS", "cannot identify"), ("PNG", "truncated")])
    def test_postscript_and_half_a_file_are_refused(self, kind, cause):
        Image.fromarray(PIXELS).save("a.png", kind)
        write("a.png", Path("a.png").read_bytes()[: 100 if kind == "PNG" else None])
        with pytest.raises(BadInput, match=f"^a.png: cannot be read as an image .*{cause}"):
            read("a.png", PHOTO, **PLAIN)


class TestRaw:
    def test_nxp_files_with_their_twins_need_a_layout(self):
        for index, sample in enumerate(MAPS):
            write(f"test/{index}.bin", sample.transpose(0, 2, 3, 1).tobytes())
            write(f"test/{index}.txt", "Flattened tensor shape:(60,)\nOriginal tensor shape:[1, 3, 4, 5]\n[0.]")
        with pytest.raises(BadInput, match=r"0.bin.*--layout nchw.*--layout nhwc"):
            read("test", MAP)
        assert np.array_equal(read("test", MAP, layout="nhwc")[0], MAPS)

    @pytest.mark.parametrize("flags", [{}, {"layout": "nhwc"}])
    def test_what_opdrift_gathered_describes_itself(self, flags):
        for index, pair in enumerate(zip(MAPS, IDS, strict=True)):
            gathered.leave(Path(gathered.CALIBRATION), gathered.input_files(index, 2), pair)
        gathered.complete(Path())
        maps, ids = read(gathered.CALIBRATION, MAP, TOKENS, **flags)
        assert np.array_equal(maps, MAPS) and np.array_equal(ids, IDS)

    @pytest.mark.parametrize(
        "names", ["data/{n:04}/{i:02}.bin", "data/{name}/{n}.raw", "data/sample{n}/{name}.BIN", "data/a/{n}/in_{i}.raw"]
    )
    def test_two_inputs(self, names):
        for n, pair in enumerate(zip(MAPS, IDS, strict=True)):
            for i, name in enumerate(["image", "ids"]):
                write(names.format(n=n, i=i, name=name), pair[i].tobytes())
        maps, ids = read("data", MAP, TOKENS, layout="nchw")
        assert np.array_equal(maps, MAPS) and np.array_equal(ids, IDS)

    def test_float64_is_not_taken_for_two_samples(self):
        write("a.raw", np.array([1.5, 2, 3]).tobytes())
        with pytest.raises(BadInput, match=r"24 bytes.*takes 12.*64-bit.*--raw-dtype"):
            read("a.raw", ROW)
        assert np.array_equal(read("a.raw", ROW, raw_dtype="float64")[0], [[[1.5, 2, 3]]])

    def test_a_stack_and_a_dynamic_axis(self):
        write("stack.bin", MAPS.tobytes())
        assert np.array_equal(read("stack.bin", MAP, layout="nchw", raw_dtype="float32")[0], MAPS)
        write("ids.bin", IDS[0].astype("int32").tobytes())
        assert np.array_equal(read("ids.bin", SENTENCE, raw_dtype="int32")[0], IDS[:1])

    @pytest.mark.parametrize("order", [None, "nchw", "nhwc"])
    def test_an_input_that_may_have_its_channels_last_is_never_rearranged(self, order):
        write("a.raw", PIXELS.tobytes())
        into = slot(1, 6, 8, 3, dtype=torch.uint8)
        with pytest.raises(BadInput, match="--layout input"):
            read("a.raw", into, layout=order)
        assert np.array_equal(read("a.raw", into, layout="input")[0], [[PIXELS]])

    def test_arrays_with_their_channels_last_are_transposed_only_on_request(self):
        np.save("a.npy", MAPS[:, 0].transpose(0, 2, 3, 1))
        with pytest.raises(BadInput, match=r"\[12, 4, 5, 3\].*\[1, 3, 4, 5\].*--layout nhwc"):
            read("a.npy", MAP)
        assert np.array_equal(read("a.npy", MAP, layout="nhwc")[0], MAPS)


class TestInputList:
    @pytest.fixture(autouse=True)
    def _files(self, _in_a_folder):
        for n in range(3):
            write(f"set/my data/image_{n}.raw", MAPS[n].tobytes())
            write(f"set/my data/ids_{n}.raw", IDS[n].tobytes())

    @pytest.mark.parametrize("given", ["set", "set/input_list.txt"])
    @pytest.mark.parametrize(
        "line",
        [
            "my data/image_{n}.raw my data/ids_{n}.raw",
            "ids:=my data/ids_{n}.raw\timage:=./my data/image_{n}.raw ",
            '"set\\my data\\image_{n}.raw" "set\\my data\\ids_{n}.raw"',
            "/data/local/tmp/my data/image_{n}.raw /data/local/tmp/my data/ids_{n}.raw",
        ],
    )
    def test_the_list_decides_the_order(self, line, given):
        write("set/input_list.txt", "\ufeff#out\r\n%out\r\n" + "\r\n\r\n".join(line.format(n=n) for n in (2, 0)))
        maps, ids = read(given, MAP, TOKENS, layout="nchw")
        assert np.array_equal(maps, MAPS[[2, 0]]) and np.array_equal(ids, IDS[[2, 0]])

    @pytest.mark.parametrize(
        ("content", "cause"),
        [
            ("my data/ids_0.raw\ngone.raw", "line 2: there is no file 'gone.raw'"),
            ("my data/ids_0.raw 7", "line 1: '7' is no data file"),
            ("my data/ids_0.raw my data/ids_1.raw", "lists 2 files in a line"),
            ("/a/my data/ids_0.raw\n/b/my data/ids_0.raw", "line 2.*would both be"),
        ],
    )
    def test_refusals(self, content, cause):
        write("set/list.txt", content)
        with pytest.raises(BadInput, match=f"^set/list.txt.*{cause}"):
            read("set/list.txt", TOKENS)


class TestText:
    @pytest.mark.parametrize(
        "content",
        [
            "1.5,-2,300\n4,0.25,6\n",
            "\ufeff1.5,-2,300\r\n4,0.25,6\r\n",
            "1.5\t-2\t300\r4\t0.25\t6".encode("utf-16"),
            "Größe;b;c\n1,5;-2;300\n;;\n4;0,25;6;\n".encode("cp1252"),
            "Run 3 of 2024,,\n\na,b,c\n1.5, \u22122, 3E+02\n\n4, .25, 6\n,,\n",
            '"1,5","-2","300"\n"4","0,25","6"',
            "# saved by NumPy\n  1.5  -2  3e2\n4 0.25 6",
            "Inference run 2\n1.5 -2 300\n4 0.25 6",
            "1.5|-2|300|4|0.25|6",
            "value\n1.5\n-2\n300\n4\n0.25\n6",
            "0,1,2\n1.5,-2,300\n4,0.25,6",
            ",0,1,2\n0,1.5,-2,300\n1,4,0.25,6",
            ",a,b,c\n7,1.5,-2,300\n8,4,0.25,6",
            ",a,b,c\n,1.5,-2,300\n,4,0.25,6",
            "[[1.5, -2, 300], [4, 0.25, 6]]",
            "[1.5, -2, 300]\n[4, 0.25, 6]",
            "tensor([[[1.5, -2., 300.]],\n\n   [[4., 0.25, 6.]]], dtype=torch.float64)",
            "Flattened tensor shape:(6,)\nOriginal tensor shape:[2, 3]\n[ 1.5 -2. 300. 4.\n 0.25 6. ]",
        ],
    )
    def test_however_it_was_saved(self, content):
        write("a.csv", content)
        assert np.array_equal(read("a.csv", ROW)[0], [[[1.5, -2, 300]], [[4, 0.25, 6]]])

    @pytest.mark.parametrize(
        ("into", "content", "cause"),
        [
            (ROW, "1,2,3\n4,,6", "line 2, value 2: is empty"),
            (ROW, "1,two,3\n4,5,6", "line 1, value 2: 'two' is not a number"),
            (ROW, "one,2,3\n4,5,6", "line 1, value 1: 'one' is not a number"),
            (ROW, "#N/A,2,3\n4,5,6", "line 1, value 1: '#N/A' is not a number"),
            (ROW, "1 2 3\n4,5,6", "line 1, value 1"),
            (ROW, "1,2,3\n4,5\n6,7,8,9", "row 2 holds 2"),
            (ROW, "1,2,3,0\n4,5,6,1\n7,8,9,0", "3 rows of 4 values.*column of labels"),
            (ROW, "1,4\n2,5\n3,6", "3 rows of 2 values"),
            (ROW, "1\n2\n3\n4", "holds 4 values.*takes 3"),
            (ROW, "1,234;2;3", "line 1: the comma in '1,234'"),
            (ROW, "1.234;2;3", "line 1: the point in '1.234'"),
            (ROW, "0,1,2\n4,5,6", "line 1: .*titles or data"),
            (ROW, "[1. 2. ... 9.]", "printing left out"),
            (ROW, "[[1, 2, 3], [4, 5, 6", "cut short"),
            (ROW, "a,b,c\n", "no row of numbers"),
            (ROW, "", "holds no numbers"),
            (TOKENS, "1,2.5,3", "fractions.*int64"),
            (SENTENCE, "1 2 3 4 5", "takes 4 at most"),
            (slot(1, 9, 9, dynamic=[1, 2]), "1 2 3 4", "several dynamic axes"),
            (MAP, "1 " * 60, "--layout"),
        ],
    )
    def test_what_is_ambiguous_or_broken_is_named(self, into, content, cause):
        write("a.txt", content)
        with pytest.raises(BadInput, match=f"^a.txt.*{cause}"):
            read("a.txt", into)

    def test_sentences_of_tokens_keep_their_lengths_and_digits(self):
        write("a.txt", f"5 6 7\n8\n{2**62 + 1} 9\n")
        assert [ids.tolist() for ids in read("a.txt", SENTENCE)[0]] == [[[5, 6, 7]], [[8]], [[2**62 + 1, 9]]]

    def test_a_folder_with_a_file_for_each_sample(self):
        for stray in ("README.txt", "labels.csv", ".DS_Store"):
            write(f"data/{stray}", "1,2")
        for index, sample in enumerate(IDS):
            np.savetxt(f"data/{index}.txt", sample)
        assert np.array_equal(read("data", TOKENS)[0], IDS)


def test_keyword_inputs_are_found_by_name():
    class Masked(torch.nn.Module):
        def forward(self, ids, *, scale, mask):
            return ids * mask * scale

    example = torch.ones(1, 3, dtype=torch.int64)
    program = torch.export.export(Masked(), (example,), {"scale": 2, "mask": example.bool()})
    write("data/mask.csv", "True,False,True")
    write("data/ids.bin", IDS[0].tobytes())
    ((ids, scale, mask),) = Samples(program, Path("data"))
    assert (ids.tolist(), scale, mask.tolist()) == ([[100, 101, 102]], 2, [[True, False, True]])


def test_a_bundle_of_nhwc_data_is_reopened_as_it_was_read(check, model_file):
    """Both orders have one shape here, so only the recipe tells them apart."""
    model = model_file("return self.stem(x)", inputs="torch.randn(1, 4, 4, 4)")
    data = RANDOM.normal(size=(1, 4, 4, 4)).astype("float32")
    write("a.raw", data.transpose(0, 2, 3, 1).tobytes())
    report = check(model, "xnnpack", "int8", "--inputs", "a.raw", "--calibration", "a.raw", "--layout", "NHWC")
    assert np.array_equal(report.tensors["sample-0"]["input.0"], data)
    with reopened(Path("out"), Path("again"), True, None, Workspace(), aimed=None) as (job, *_):
        for path in (job.subject.inputs, job.subject.calibration):
            assert np.array_equal(read(path, slot(1, 4, 4, 4), **vars(job.recipe.reading))[0], [data])


def test_photographs_are_checked_under_an_old_recipe(cli, model_file):
    model = model_file("return x.relu()", inputs="torch.randn(1, 3, 3, 4)")
    Image.fromarray(PIXELS).save("a.png")
    write("recipe.json", json.dumps({"target": "xnnpack", "precision": "fp32"}))
    flags = [model, "--recipe", "recipe.json", "--inputs", "a.png", "--out", "out", "--resize", "3x4"]
    refused = cli("check", *flags, "--mean", "123.7,116.3,103.5", "--std", "58")
    assert refused.status == 2 and "Divide both by 255" in refused.err
    assert cli("check", *flags, "--mean", "0.5,0.4,0.3", "--std", "0.25").status == 0
    assert opdrift.load("out").recipe.reading == Reading(resize=(3, 4), mean=(0.5, 0.4, 0.3), std=(0.25,))
