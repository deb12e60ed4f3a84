"""The command line. Tests that need no process of their own call `main` in this one, which is quicker."""

import json
import os
import pickle
import re
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import onnx.parser
import psutil
import pytest

import aionn
from aionn.cli import main
from tests.support import models
from tests.support.measured import Unrated

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
PIPER = "hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
COMMAND = [sys.executable, "-m", "aionn"]
ADD = "g (float[n, 2] x, float[n, 2] y) => (float[n, 2] z) { z = Add(x, y) }"
ENDLESS = """g (float[1] x) => (float[1] y) {
    go = Constant<value = bool {1}>()
    y = Loop("", go, x) <body = body (int64 i, bool more, float[1] a) => (bool again, float[1] b) {
        again = Identity(more)
        b = Neg(a)
    }>
}"""


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert (self.status, self.err) == (0, "")
        return json.loads(self.out, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(monkeypatch, capsys):
    def call(line):
        monkeypatch.setattr(sys, "argv", ["aionn", *line.split()])
        with pytest.raises(SystemExit) as exit:
            main()
        return Result(exit.value.code, *capsys.readouterr())

    for variable in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(variable, raising=False)
    # Typer installs a hook of its own.
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    return call


def write_model(graph):
    header = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]>'
    model = onnx.parser.parse_model(header + graph)
    onnx.save(model, "m.onnx")
    return model


def test_run_reads_files_and_saves_outputs(cli):
    write_model(ADD)
    np.save("x.npy", [[1.0, 2.0]])
    Path("y.json").write_text("[[10, 20]]")
    result = cli("run m.onnx x=x.npy y=y.json --save z=z.npy --json").json
    assert (result["inputs"]["y"]["kind"], result["inputs"]["y"]["shape"]) == ("tensor", [1, 2])
    assert result["outputs"] == {
        "z": {"kind": "tensor", "dtype": "float32", "shape": [1, 2], "value": [[11, 22]]}
    }
    assert result["report"]["attempts"] == [{"step": 0, "device": "cpu", "code": "NO_ERROR"}]
    assert np.load("z.npy").tolist() == [[11, 22]]

    rows = [" ".join(line.split()) for line in cli("run m.onnx x=x.npy y=y.json").out.splitlines()]
    assert "x float32 (1, 2) file" in rows
    assert "z float32 (1, 2) 11 to 22 [11, 22]" in rows


def test_json_spells_out_what_json_cannot_hold(cli):
    write_model("g (float[4] x) => (float[4] y) { y = Identity(x) }")
    np.save("x.npy", np.float32([np.nan, np.inf, -np.inf, 1]))
    result = cli("run m.onnx x=x.npy --json --save y=y.json").json
    assert result["outputs"]["y"]["value"] == ["NaN", "Infinity", "-Infinity", 1]
    assert json.loads(Path("y.json").read_text()) == ["NaN", "Infinity", "-Infinity", 1]


def test_made_up_inputs_follow_the_seed(cli):
    write_model(ADD)
    first, again, other = (cli(f"run m.onnx --json --seed {seed}").json["outputs"] for seed in (1, 1, 2))
    assert first == again != other


def test_given_inputs_and_dim_size_the_made_up_ones(cli):
    write_model("g (float[n, 2] x, float[n, m, ?] y) => (float[n, m, ?] z) { z = Identity(y) }")
    np.save("x.npy", np.ones((5, 2)))
    inputs = cli("run m.onnx x=x.npy --dim m=3 --dim y:2=7 --json").json["inputs"]
    assert (inputs["y"]["shape"], inputs["y"]["made_up"], inputs["x"]["made_up"]) == ([5, 3, 7], True, False)


@pytest.mark.parametrize(
    ("graph", "expected"),
    [
        ("g (seq(float[3]) x) => (float[?] y) { y = ConcatFromSequence<axis = 0>(x) }", {"shape": [6]}),
        ("g (seq(float[n]) x) => (seq(float[n]) y) { y = Identity(x) }", {"kind": "sequence", "length": 2}),
        ("g (optional(float[3]) x) => (float[3] y) { y = OptionalGetElement(x) }", {"shape": [3]}),
        ("g (bfloat16[2] x) => (bfloat16[2] y) { y = Identity(x) }", {"dtype": "bfloat16"}),
        ("g (float8e5m2[2] x) => (float8e5m2[2] y) { y = Identity(x) }", {"dtype": "float8_e5m2"}),
        (
            "g (int4[3] x) => (float[3] y) <float s = {2}> { y = DequantizeLinear(x, s) }",
            {"value": [2, 2, 2]},
        ),
        ("g (string x) => (string y) { y = Identity(x) }", {"dtype": "string", "shape": []}),
        ("g (bool x) => (bool y) { y = Not(x) }", {"value": False}),
        ("g (int32[2] a, int32[2] b) => (int32[2] y) { y = Div(a, b) }", {"value": [1, 1]}),
        ("g (float[1] x) => (float[1] y) <float[1] x = {4}> { y = Neg(x) }", {"value": [-4]}),
        ("g () => (float[1] y) { y = Constant<value = float[1] {3}>() }", {"value": [3]}),
        (
            "g (map(int64, float) x) => (float[1, 3] y)"
            " { y = ai.onnx.ml.DictVectorizer<int64_vocabulary = [0, 1, 2]>(x) }",
            {"shape": [1, 3]},
        ),
        (
            "g (map(string, float) x) => (float[1, 2] y)"
            ' { y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(x) }',
            {"shape": [1, 2]},
        ),
        (
            "g (float[?, ?, ?, ?] x) => (float[?, 1, ?, ?] y) <float[1, 3, 1, 1] w = {1, 1, 1}>"
            " { y = Conv<strides = [32, 32]>(x, w) }",
            {"shape": [1, 1, 7, 7]},
        ),
        ("g (uint8[b, ?, ?, 3] x) => (int64[4] y) { y = Shape(x) }", {"value": [1, 224, 224, 3]}),
    ],
)
def test_inputs_of_every_kind_are_made_up(cli, graph, expected):
    write_model(graph)
    output = cli("run m.onnx --json").json["outputs"]["y"]
    assert {key: output[key] for key in expected} == expected
    assert cli("run m.onnx").status == cli("inspect m.onnx").status == 0


def test_a_map_with_integer_keys_is_read_from_json(cli):
    write_model(
        "g (map(int64, float) x) => (float[1, 2] y)"
        " { y = ai.onnx.ml.DictVectorizer<int64_vocabulary = [4, 7]>(x) }"
    )
    Path("x.json").write_text('{"7": 1.5}')
    assert cli("run m.onnx x=x.json --json").json["outputs"]["y"]["value"] == [[0, 1.5]]


@pytest.mark.parametrize(("kind", "values"), [("string", ["é", "two"]), ("bfloat16", [1.5, -2.0])])
def test_saved_outputs_load_without_pickle(cli, kind, values):
    write_model(f"g ({kind}[2] x) => ({kind}[2] y) {{ y = Identity(x) }}")
    np.save("x.npy", values)
    assert cli("run m.onnx x=x.npy --save y=y.npy").status == 0
    assert np.load("y.npy").tolist() == values


def test_scikit_learn_export_with_strings(cli):
    import pandas as pd
    from skl2onnx import to_onnx
    from sklearn.compose import make_column_transformer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    frame = pd.DataFrame({"city": pd.Series(["a", "b"] * 2, dtype=object), "age": np.float32([1, 8, 2, 9])})
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["city"]), (StandardScaler(), ["age"])
    )
    pipeline = make_pipeline(columns, LogisticRegression()).fit(frame, ["young", "old"] * 2)
    onnx.save(to_onnx(pipeline, frame, target_opset=18), "m.onnx")
    np.save("age.npy", [[-50.0], [50.0], [60.0]])

    outputs = cli("run m.onnx age=age.npy --json").json["outputs"]
    assert outputs["output_label"]["value"] == ["young", "old", "old"]
    assert [row["old"] > 0.9 for row in outputs["output_probability"]["value"]] == [False, True, True]
    assert "sequence of 1" in cli("run m.onnx").out
    assert "use .json" in cli("run m.onnx --save output_probability=p.npy").err


def test_minilm_runs_on_made_up_inputs(cli):
    hidden = cli(f"run {MINILM} --dim batch_size=2 --json").json["outputs"]["last_hidden_state"]
    assert hidden["shape"] == [2, 16, 384]
    assert 0.1 < np.std(hidden["value"]) < 2


def test_piper_runs_on_made_up_inputs(cli):
    audio = np.array(cli(f"run {PIPER} --json").json["outputs"]["output"]["value"])
    assert audio.size > 16 * 256
    assert 0 < np.abs(audio).max() <= 1


def test_inspect(cli):
    write_model("g (float[n, ?] x, float[1] w) => (float[n, ?] y) <float[1] w = {2}> { y = Mul(x, w) }")
    result = cli("inspect m.onnx --json --threads 1 --device cpu --no-fallback").json
    assert result["inputs"]["x"]["shape"] == ["n", None]
    assert [spec["required"] for spec in result["inputs"].values()] == [True, False]
    (step,) = result["plan"]["steps"]
    assert (result["threads"], step["device"], step["outputs"]) == (1, "cpu", ["y"])
    assert [(node["op_type"], bool(node["reason"])) for node in step["nodes"]] == [("Mul", True)]
    assert "float32 (n, ?)" in cli("inspect m.onnx").out


@pytest.mark.parametrize(
    "command", ["inspect m.onnx", "bench m.onnx --callers 1 --seconds 1e-6 --no-compare"]
)
def test_the_plan_is_the_one_that_measurement_chose(cli, monkeypatch, command):
    def load(engine, source, **options):
        return real_load(engine, source, devices=[Unrated("sluggish", delay=0.03), Unrated("quick")])

    real_load = aionn.Engine.load
    monkeypatch.setattr(aionn.Engine, "load", load)
    write_model(ADD)
    assert re.search("(on|Devices:) quick", cli(command).out)


def test_bench_measures_one_caller_and_many(cli):
    write_model(ADD)
    results = cli("bench m.onnx --callers 4 --seconds 0.02 --no-compare --json").json["results"]
    assert [result["callers"] for result in results] == [1, 4]
    for result in results:
        assert result["calls"] >= result["callers"]
        assert result["calls_per_second"] == pytest.approx(result["calls"] / result["elapsed"])
        latency = result["latency"]
        assert 0 < latency["p50"] <= latency["p90"] <= latency["p99"] <= latency["max"] <= result["elapsed"]
    assert "Calls/s" in cli("bench m.onnx --seconds 0.01 --no-compare").out


def test_precision_is_used_and_compared(cli, any_speed):
    onnx.save(models.mlp(2, 256), "m.onnx")
    assert cli("run m.onnx --precision int8 --json").json["report"]["precision"] == "int8"
    line = "bench m.onnx --callers 2 --seconds 0.01 --no-compare --precision int8"
    original, lowered = cli(f"{line} --json").json["precisions"]
    assert (original["precision"], lowered["precision"]) == ("original", "int8")
    assert lowered["weight_bytes"] < 0.3 * original["weight_bytes"]
    assert 0 < lowered["error"] < 0.1
    assert [result["callers"] for result in lowered["results"]] == [1, 2]
    assert "It runs as int8" in cli(line).out
    assert "not used" in cli(f"{line} --max-error 0.00001").out


def test_bench_compares_the_devices_that_are_given(cli):
    write_model(ADD)
    line = "bench m.onnx --callers 1 --seconds 0.01 -d cpu -d reference"
    rows = cli(f"{line} --json").json["devices"]
    assert [(row["device"], row["node_share"], row["steps"], row["note"]) for row in rows] == [
        ("cpu", 1, 1, ""),
        ("reference", 1, 1, "agrees with cpu"),
    ]
    assert all(row["latency"] > 0 and row["load_time"] > 0 for row in rows)
    assert cli(line).out.split("\nreference")[1].split()[:2] == ["100%", "1"]
    assert cli(f"{line} --no-compare --json").json["devices"] == []


def test_bench_compares_the_devices_of_this_machine_and_says_why_one_fails(cli, monkeypatch):
    async def present():
        names = ["cpu", "reference", "ray", "unplugged"]
        return [*(aionn.DeviceInfo(name, True, "") for name in names), aionn.DeviceInfo("cuda", False, "")]

    monkeypatch.setattr(aionn, "list_devices", present)
    write_model(ADD)
    line = "bench m.onnx --callers 1 --seconds 0.01 --json"
    cpu, unplugged = cli(line).json["devices"]
    assert (cpu["device"], unplugged["device"], unplugged["latency"]) == ("cpu", "unplugged", None)
    assert "no device 'unplugged'" in unplugged["note"]
    assert cli(f"{line} -d cpu").json["devices"] == []


def test_inspect_draws_the_plan(cli):
    write_model(ADD)
    assert cli("inspect m.onnx --draw plan.svg --json").json["plan"]["simple"]
    picture = ElementTree.parse("plan.svg").getroot()
    assert picture.tag == "{http://www.w3.org/2000/svg}svg"
    assert all(word in " ".join(picture.itertext()) for word in ("cpu", "Add"))
    for arguments, why in [
        ("absent.onnx --draw plan.png", ".svg"),
        ("m.onnx --draw no/p.svg", "cannot write"),
    ]:
        result = cli(f"inspect {arguments}")
        assert (result.status, result.out) == (1, "")
        assert why in result.err


def test_devices_and_version(cli):
    assert {device["name"]: device["available"] for device in cli("devices --json").json["devices"]}["cpu"]
    assert ["cpu", "yes"] in [line.split()[:2] for line in cli("devices").out.splitlines()]
    assert cli("--version").out == f"aionn {aionn.__version__}\n"


@pytest.mark.parametrize("command", ["run m.onnx", "inspect m.onnx", "run m.onnx --save nothing=y.npy"])
def test_names_are_printed_as_they_are(cli, command):
    model = write_model("g (float[1] x) => (float[1] y) { y = Neg(x) }")
    model.graph.output[0].name = model.graph.node[0].output[0] = "../[/red]:smile:\x1b[2J"
    onnx.save(model, "m.onnx")
    result = cli(command)
    assert r"../[/red]:smile:\x1b[2J" in result.out + result.err
    assert os.listdir() == ["m.onnx"]


def test_progress_is_drawn_on_a_terminal_and_stays_off_stdout(cli, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    result = cli(f"bench {MINILM} --seconds 0.01 --callers 2 --no-compare --json")
    assert len(json.loads(result.out)["results"]) == 2
    assert all(stage in result.err for stage in ("Downloading", "Loading", "Timing 2 callers"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run absent.onnx", "absent.onnx"),
        ("inspect text.npy", "text.npy"),
        ("run hf://owner", "hf://"),
        ("run m.onnx x.npy", "expected NAME=FILE"),
        ("run m.onnx x=absent.npy", "cannot read input 'x' from absent.npy"),
        ("run m.onnx x=.", "cannot read input 'x'"),
        ("run m.onnx x=text.npy", "not a .npy file"),
        ("run m.onnx x=cut.npy", "cut short"),
        ("run m.onnx x=objects.npy", "pickled objects"),
        ("run m.onnx x=pickle.npy", "it is a pickle"),
        ("run m.onnx x=both.npz", "zip archive"),
        ("run m.onnx x=cut.json", "cannot read input 'x'"),
        ("run m.onnx x=ragged.json", "differ in length"),
        ("run m.onnx x=x.npy x=x.npy", "given twice"),
        ("run m.onnx xx=x.npy", "Did you mean 'x'"),
        ("run m.onnx x=flat.npy", "batch axis"),
        ("bench m.onnx x=flat.npy", "batch axis"),
        ("run m.onnx --dim n=-1", "NAME=N"),
        ("run m.onnx --dim rows=1", "['n']"),
        ("run m.onnx --dim n=900000000000000000", "smaller dimensions"),
        ("run m.onnx x=x.npy --dim n=9", "where n is 3"),
        ("run m.onnx --save w=w.npy", "outputs are ['z']"),
        ("run m.onnx --save z=z.txt", ".npy or .json"),
        ("run m.onnx --save z=absent/z.npy", "no folder"),
        ("run m.onnx --device abacus --fallback", "abacus"),
    ],
)
def test_a_mistake_gets_a_message(cli, line, message):
    write_model(ADD)
    np.save("x.npy", np.ones((3, 2)))
    np.save("flat.npy", np.ones(2))
    np.save("objects.npy", np.array([{}], dtype=object))
    np.savez("both.npz", x=1, y=2)
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-5])
    Path("pickle.npy").write_bytes(pickle.dumps([1]))
    Path("text.npy").write_text("one, two")
    Path("cut.json").write_text("[[1,")
    Path("ragged.json").write_text("[[1, 2], [3]]")
    result = cli(f"{line} --json")
    assert (result.status, result.out) == (1, "")
    assert result.err.startswith("error: ")
    assert message in result.err


@pytest.mark.parametrize(
    "option", ["--threads=0", "--timeout=nan", "--seconds=inf", "--callers=0", "--seed=-1"]
)
def test_a_bad_option_is_a_usage_error(cli, option):
    result = cli(f"bench m.onnx {option}")
    assert (result.status, result.out) == (2, "")
    assert "Invalid value" in result.err


def test_a_refusal_of_made_up_inputs_says_that_they_were(cli):
    write_model("g (float[1, n] x) => (float[5] y) <int64[1] s = {5}> { y = Reshape(x, s) }")
    assert "were made up" in cli("run m.onnx").err
    assert cli("run m.onnx --dim n=5").status == 0


@pytest.mark.parametrize("command", ["run", "bench"])
def test_timeout_ends_an_endless_model(cli, command):
    write_model(ENDLESS)
    result = cli(f"{command} m.onnx --timeout 0.05")
    assert result.status == 1
    assert "deadline" in result.err or "timeout" in result.err


@pytest.mark.parametrize("options", [["--json"], []])
def test_a_closed_pipe_ends_quietly(options):
    write_model(ADD)
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        result = subprocess.run([*COMMAND, "run", "m.onnx", *options], stdout=pipe, stderr=subprocess.PIPE)
    assert result.returncode != 0
    assert b"Traceback" not in result.stderr
    assert b"BrokenPipe" not in result.stderr


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
@pytest.mark.parametrize("command", ["run", "bench"])
def test_ctrl_c_ends_an_endless_model(command):
    write_model(ENDLESS)
    start = "import aionn.cli; print(flush=True); aionn.cli.main()"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", start, command, "m.onnx"], **pipes) as child:
        try:
            child.stdout.readline()
            process = psutil.Process(child.pid)
            imported = process.cpu_times().user
            while child.poll() is None and process.cpu_times().user < imported + 0.7:
                time.sleep(0.02)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=30) == (b"", b"")
            assert child.returncode == 130
        finally:
            child.kill()
