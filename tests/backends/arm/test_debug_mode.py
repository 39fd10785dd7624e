"""Debug mode and `where`: from a line to TOSA operators and Ethos-U commands, and back."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from stories import TESTS
from tosa.Op import Op
from tosa.TosaGraph import TosaGraph

from opdrift.commands import main

MODELS = TESTS / "models"
MODEL = MODELS / "two_partitions.py"
NAMES = {number: name for name, number in vars(Op).items() if name.isupper()}


def line_of(text, file=MODEL):
    (number,) = (n for n, line in enumerate(file.read_text().splitlines(), 1) if line.strip() == text)
    return number


STEM, NORM = line_of("x = self.stem(x)"), line_of("x = self.norm(x)")
SIGMOID, PRODUCT = line_of("gate = torch.sigmoid(x)"), line_of("x = x * gate")
TOPK, HEAD = line_of("x = torch.topk(x, x.shape[-1]).values"), line_of("return self.head(x)")
MIX, TANH = line_of("x = self.mix(x)"), line_of("return torch.tanh(x)")


def with_records(flatbuffer):
    """Each computing operator in the file itself with its record or None, read without opdrift."""
    graph, beside = TosaGraph.GetRootAs(flatbuffer.read_bytes()), flatbuffer.with_suffix(".debug.json")
    listed = {r["tosa_info"]["node_name"]: r for r in json.loads(beside.read_text())} if beside.exists() else {}
    blocks = [graph.Regions(region).Blocks(0) for region in range(graph.RegionsLength())]
    return [
        (NAMES[o.Op()], listed.get(o.Outputs(0).decode()) or json.loads(o.Location().Text() or "null"))
        for block in blocks
        for o in map(block.Operators, range(block.OperatorsLength()))
        if not NAMES[o.Op()].startswith("CONST")
    ]


def lines_by_operator(flatbuffer):
    found = {}
    for name, record in with_records(flatbuffer):
        found.setdefault(name, set()).add(record["source_info"]["line"])
    return found


def compiled(folder, model, *flags):
    assert main(["compile", str(model), *flags, "--output", str(folder / "out"), "-i", str(folder / "files")]) == 0
    return folder / "files"


@pytest.fixture(scope="module")
def modes(tmp_path_factory):
    flags = {"json": ["--enable_debug_mode", "json"], "tosa": ["--enable_debug_mode", "tosa"], "off": []}
    return {mode: compiled(tmp_path_factory.mktemp(mode), MODEL, "--target", "tosa", *flags[mode]) for mode in flags}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    out = tmp_path_factory.mktemp("ethos") / "bundle"
    assert main(["check", str(MODEL), "--target", "ethos-u85-256", "--out", str(out)]) == 0
    return out


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    """What Arm's own compiler writes in each mode. It gets a fresh process, since scales must match to the bit."""
    folders = {}
    for mode, target in (("json", "ethos-u55-128"), ("tosa", "TOSA-1.0+INT")):
        folders[mode] = folder = tmp_path_factory.mktemp(f"upstream-{mode}")
        flags = ["-m", MODEL, "-d", "-q", "-t", target, "-i", folder, "-o", folder, "--enable_debug_mode", mode]
        subprocess.run([sys.executable, "-m", "executorch.backends.arm.scripts.aot_arm_compiler", *flags], check=True)
    return folders


@pytest.fixture
def where(cli):
    def ask(path, query):
        run = cli("where", path, query, "--json")
        assert run.status == 0, run.err
        return json.loads(run.out)

    return ask


def lines(matches):
    return {match["source"] and match["source"]["line"] for match in matches}


def became(matches):
    return {operator["name"] for match in matches for operator in match["tosa"]}


@pytest.mark.parametrize("mode", ["json", "tosa"])
def test_every_operator_leads_to_the_right_line(modes, mode):
    first, second = map(lines_by_operator, sorted(modes[mode].glob("*.tosa")))
    assert (first["CONV2D"], first["TABLE"], first["MUL"]) == ({STEM}, {SIGMOID}, {PRODUCT})
    assert first["RESCALE"] == {STEM, PRODUCT}
    assert set().union(*first.values()) == {STEM, SIGMOID, PRODUCT}
    assert (second["CONV2D"], second["RESCALE"], second["TABLE"]) == ({MIX}, {MIX}, {TANH})
    assert set().union(*second.values()) == {MIX, TANH}


def test_a_record_names_the_exported_node(modes):
    import torch

    program = torch.export.load(modes["json"] / "two_partitions_exported_program.pt2")
    targets = {node.name: str(node.target) for node in program.graph.nodes}
    exported = [r["exported_info"] for file in modes["json"].glob("*.tosa") for _, r in with_records(file)]
    assert all(targets[info["node_name"]] == info["operator_name"] for info in exported)
    assert {info["module"] for info in exported} == {"stem", "", "head.mix", "head"}


def test_records_keep_arms_fields_and_fill_their_holes(modes, upstream):
    def shape(record):
        return {key: set(value) if isinstance(value, dict) else type(value) for key, value in record.items()}

    theirs = {
        "json": json.loads((upstream["json"] / "debug.json").read_text())[0],
        "tosa": with_records(next(upstream["tosa"].glob("*.tosa")))[0][1],
    }
    for mode, record in theirs.items():
        ours = dict(with_records(modes[mode] / "two_partitions.partition-0.tosa"))
        assert shape(ours["TABLE"]).items() >= shape(record).items()
        assert ("tosa_info" in ours["TABLE"]) == (mode == "json")
        assert f"line {SIGMOID}, in forward" in "".join(ours["TABLE"]["torch_info"]["stack_trace"])
    listed = json.loads((modes["json"] / "two_partitions.partition-0.debug.json").read_text())
    same = [
        r["tosa_info"] for r in listed if r["tosa_info"]["operator_id"] == theirs["json"]["tosa_info"]["operator_id"]
    ]
    assert same[0]["operator_name"] == theirs["json"]["tosa_info"]["operator_name"]


def test_debug_mode_changes_nothing_that_is_computed(modes):
    import tosa_reference_model

    programs = {(folder.parent / "out" / "two_partitions.pte").read_bytes() for folder in modes.values()}
    assert len(programs) == 1
    data = np.random.default_rng(0).integers(-128, 128, (1, 4, 9, 11), dtype=np.int8)
    graphs = {mode: (folder / "two_partitions.partition-0.tosa").read_bytes() for mode, folder in modes.items()}
    assert graphs["json"] == graphs["off"] != graphs["tosa"]
    ((plain,), _), ((embedded,), status) = (tosa_reference_model.run(graphs[mode], [data]) for mode in ("off", "tosa"))
    assert status == tosa_reference_model.GraphStatus.TOSA_VALID
    assert plain.std() > 1 and np.array_equal(plain, embedded)


def test_the_body_of_a_branch_leads_to_the_line_that_branches(cli, model_file, tmp_path):
    body = """
    def low(v):
        return torch.sigmoid(v)
    def high(v):
        return v + v
    return torch.cond(x.sum() > 0, low, high, (x,))
    """
    model = model_file(body)
    assert cli("compile", model, "-t", "TOSA-1.0+FP+cf", "--enable_debug_mode", "tosa", "-o", "out").status == 0
    found = lines_by_operator(tmp_path / "out" / "model.partition-0.tosa")
    branching = line_of("return torch.cond(x.sum() > 0, low, high, (x,))", model)
    assert found["SIGMOID"] == found["ADD"] == found["COND_IF"] == {branching}


def test_an_operator_that_the_quantizer_decomposes_keeps_its_line(cli, model_file, tmp_path):
    model = model_file("y = x.transpose(2, 3)\nz = x @ y\nreturn z - z.amax(1, keepdim=True)")
    assert cli("check", model, "--target", "tosa", "--out", "out").status == 0
    found = lines_by_operator(tmp_path / "out" / "artifacts" / "partition-0.tosa")
    assert found["MATMUL"] == {line_of("z = x @ y", model)}
    assert json.loads((tmp_path / "out" / "report.json").read_text())["coverage"]["compared"] == 4


def test_where_goes_both_ways_on_every_kind_of_path(where, modes, bundle, tmp_path):
    bare = shutil.copy(modes["tosa"] / "two_partitions.partition-0.tosa", tmp_path / "bare.tosa")
    for path in (modes["json"], modes["tosa"], bare, bundle, shutil.make_archive(tmp_path / "b", "zip", bundle)):
        (match,) = where(path, f"two_partitions.py:{SIGMOID}")
        (table,) = (operator for operator in match["tosa"] if operator["name"] == "TABLE")
        assert match["node"] == "sigmoid"
        assert SIGMOID in lines(where(path, table["outputs"][0])) <= {SIGMOID, TANH}
        assert SIGMOID in lines(where(path, f"tosa:{table['index']}"))
        assert lines(where(path, "MUL")) == {PRODUCT}
        assert "CONV2D" in became(where(path, "stem"))


def test_a_module_or_a_calling_line_covers_what_is_inside(where, modes):
    assert lines(where(modes["json"], "head")) == {MIX, TANH}
    assert lines(where(modes["json"], "head.mix")) == {MIX}
    assert lines(where(modes["json"], f"models/two_partitions.py:{HEAD}")) == {MIX, TANH}


def test_a_folded_operator_and_one_on_the_cpu_are_explained(cli, modes):
    folded = cli("where", modes["json"], f"two_partitions.py:{NORM}").out
    assert "CONV2D" in folded and f"fused with conv2d (two_partitions.py:{STEM})" in folded
    assert "on the CPU: Not included in" in cli("where", modes["json"], f"two_partitions.py:{TOPK}").out


def test_an_offset_leads_to_its_line(cli, where, bundle):
    rows = json.loads((bundle / "artifacts" / "partition-0.npu.json").read_text())
    (convolution,) = (row for row in rows if row["name"] == "Conv2D")
    assert (convolution["tosa_operator"], convolution["source"]["line"]) == ("CONV2D", STEM)
    assert all(row["source"] for row in rows)
    (offset,) = convolution["offsets"]
    stream = np.load(bundle / "artifacts" / "partition-0.vela.npz")["cmd_data"].tobytes()[32:]  # after its header
    assert stream[offset : offset + 2] == b"\x02\x00"  # NPU_OP_CONV
    for query in (offset, hex(offset), f"offset:{offset - 8}"):
        matches = [match for match in where(bundle, query) if match["tosa"][0]["partition"] == "partition-0"]
        assert matches[0]["source"]["line"] == STEM
    assert "The nearest: offset:" in cli("where", bundle, 10**7).err


def test_a_report_has_velas_figures_and_says_where_they_come_from(cli, bundle):
    report = json.loads((bundle / "report.json").read_text())
    rows = {row["id"]: row for row in report["operators"]}
    summaries = [file.read_text().splitlines() for file in (bundle / "artifacts").glob("*.vela-summary.csv")]
    totals = [dict(zip(head.split(","), row.split(","), strict=True))["cycles_total"] for head, row in summaries]
    assert sum(row["metrics"].get("cycles", 0) for row in rows.values()) == sum(map(float, totals))
    assert rows["conv2d"]["metrics"]["macs"] >= 9 * 11 * 8 * 4 * 3 * 3
    assert [name for name, row in rows.items() if row["on_cpu"]] == ["topk"]
    shown = cli("show", bundle).out
    for text in ("estimates by line", "estimates by module", "head.mix", "Not included in", "not from an NPU"):
        assert text in shown


def test_where_reads_arms_embedded_records_and_admits_their_holes(where, upstream):
    (first,) = (file for file in upstream["tosa"].glob("*.tosa") if "MUL" in dict(with_records(file)))
    assert lines(where(first, "CONV2D")) == {STEM}
    assert "MUL" in became(where(first, f"two_partitions.py:{PRODUCT}"))
    assert lines(where(first, "TABLE")) == {None}


def test_arms_overwritten_records_count_only_for_the_partition_they_are_of(cli, where, upstream):
    matches = where(upstream["json"], "CONV2D")
    (traced,) = (match for match in matches if match["source"])
    (operator,) = traced["tosa"]
    has_product = "MUL" in dict(with_records(upstream["json"] / f"{operator['partition']}.tosa"))
    assert lines(matches) == {STEM if has_product else MIX, None}
    assert [operation["name"] for operation in operator["npu"]] == ["Conv2D"]
    assert "has no debug records" in cli("where", upstream["json"], "CONV2D").err


def test_arms_command_line_gives_arms_files(cli, upstream, tmp_path):
    assert cli("compile", "-m", MODEL, "-d", "-q", "-i", "files", "--enable_debug_mode", "json").status == 0
    (program,) = upstream["json"].glob("*.pte")
    ours = (tmp_path / program.name).read_bytes()
    assert np.load(upstream["json"] / "output" / "out_vela.npz")["cmd_data"].tobytes() in ours
    assert b"cortex_m::quantize_per_tensor" in ours
    flatbuffers = list(upstream["json"].glob("output_*.tosa"))
    assert len(flatbuffers) == 2
    for theirs in flatbuffers:
        assert (tmp_path / "files" / theirs.name).read_bytes() == theirs.read_bytes()
        assert all(record for _, record in with_records(tmp_path / "files" / theirs.name))
    assert (tmp_path / "files" / "two_partitions_exported_program.pt2").exists()


@pytest.mark.parametrize("mode", ["off", "tosa"])
def test_a_cut_flatbuffer_is_refused(cli, modes, mode, tmp_path):
    whole = (modes[mode] / "two_partitions.partition-0.tosa").read_bytes()
    for size in (8, *range(100, len(whole) - 8, len(whole) // 20), len(whole) - 8):
        (tmp_path / "cut.tosa").write_bytes(whole[:size])
        run = cli("where", "cut.tosa", "TABLE")
        assert run.status == 2 and "cut.tosa: it is cut off" in run.err, size


def test_a_garbled_flatbuffer_never_gives_a_traceback(cli, modes, tmp_path):
    whole, random = (modes["tosa"] / "two_partitions.partition-0.tosa").read_bytes(), np.random.default_rng(0)
    statuses = set()
    for _ in range(60):
        garbled = np.frombuffer(whole, np.uint8).copy()
        garbled[random.integers(8, len(whole), 20)] = random.integers(0, 256, 20)
        (tmp_path / "garbled.tosa").write_bytes(garbled.tobytes())
        statuses.add(cli("where", "garbled.tosa", "TABLE").status)
    assert 2 in statuses <= {0, 2}


def test_other_bad_input_gets_a_way_out(cli, modes, tmp_path):
    (tmp_path / "foreign.tosa").write_bytes(b"\x1c\0\0\0TFL3" + bytes(64))
    (tmp_path / "empty").mkdir()
    for path, query, message in (
        ("foreign.tosa", "x", "does not begin like a TOSA flatbuffer"),
        ("empty", "x", "--intermediates"),
        ("absent", "x", "no such file or folder"),
        (modes["off"], "stem", "without debug mode"),
        (modes["json"], "stemm", "The nearest: stem"),
        (modes["json"], f"two_partitions.py:{HEAD + 2}", f"The nearest: two_partitions.py:{HEAD}"),
        (modes["json"], f"two_partition.py:{STEM}", f"The nearest: two_partitions.py:{STEM}"),
        (modes["json"], "0x40", "no Ethos-U command stream"),
    ):
        run = cli("where", path, query)
        assert run.status == 2 and message in run.err, run.err


def test_where_imports_no_torch(bundle):
    code = "import sys; from opdrift.commands import main; main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, "where", bundle, "TABLE"], capture_output=True, text=True)
    assert done.returncode == 0 and "torch.sigmoid" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("target, mode", [("tosa", "json"), ("ethos-u85-256", "tosa")])
@pytest.mark.parametrize("model", ["resnet18", "mobilenet_v2", "vit_block"])
def test_real_models_are_traced_whole(model, target, mode, tmp_path):
    folder = compiled(tmp_path, MODELS / f"{model}.py", "--target", target, "--enable_debug_mode", mode)
    found = [record for file in folder.glob("*.tosa") for _, record in with_records(file)]
    rows = [row for file in folder.glob("*.npu.json") for row in json.loads(file.read_text())]
    traced = sum(bool(row["source"]) for row in rows)
    print(f"{model} on {target}: {len(found)} TOSA operators, {traced} of {len(rows)} Ethos-U operations")
    assert found and all(record and "timm" in record["source_info"]["file"] for record in found)
    assert bool(rows) == (target != "tosa") and traced >= 0.95 * len(rows)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["ethos-u55-128", "ethos-u65-256"])
def test_resnet18_compiles_under_the_defaults(target, tmp_path):
    folder = compiled(tmp_path, MODELS / "resnet18.py", "--target", target)
    manifest = json.loads((folder / "resnet18.compile.json").read_text())
    assert manifest["partitions"] == 1 and not any(row["on_cpu"] for row in manifest["operators"])
    assert not any("does not fit" in note for note in manifest["notes"])
