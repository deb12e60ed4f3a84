"""`aionn run` with files of several inputs, and CSV as spreadsheets write and read it."""

import csv
import sys
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest

import aionn.cli
from tests.cli.test_cli import ADD, cli, in_scratch_folder, write_model  # noqa: F401 (fixtures)

# ruff: noqa: F811 (the fixtures again)

PEOPLE = """g (float[n, 1] floor_area, int64[n] id, string[n, 1] zip)
    => (float[n, 1] a, int64[n] i, string[n, 1] z) {
    a = Identity(floor_area)  i = Identity(id)  z = Identity(zip)
}"""
MATRIX = "g (float[n, 2] x) => (float[n, 2] y) { y = Identity(x) }"
BIG = 2**62 + 1
CLEAN = f"zip,id,floor area,note\n01234,{BIG},1.5,x\nNA,2,,é\n"
WANTED = {"a": [[1.5], ["NaN"]], "i": [BIG, 2], "z": [["01234"], ["NA"]]}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def values(result):
    return {name: output["value"] for name, output in result.json["outputs"].items()}


def rows_of(path, **options):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, **options))


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN.encode(), ""),
        (CLEAN.replace("\n", "\r\n").encode("utf-8-sig"), ""),
        (("\n" + CLEAN.replace("\n", "\n,,,\n\n  \n")).encode(), ""),
        (CLEAN.replace("\n", ",,\n").strip().encode(), ""),
        (CLEAN.replace(",2,,", ", +2.0 ,#N/A,").replace(",id", ", id").encode(), ""),
        (GERMAN.encode("cp1252"), "--delimiter ; --decimal-comma --encoding cp1252"),
        (CLEAN.replace(",", "\t").encode("utf-16"), "--delimiter tab --encoding utf-16"),
    ],
    ids=["clean", "mark", "blank rows", "blank columns", "typed", "German", "Unicode text"],
)
def test_a_csv_file_feeds_inputs_by_name(cli, content, options):
    write_model(PEOPLE)
    Path("t.csv").write_bytes(content)
    assert values(cli(f"run m.onnx t.csv {options} --json")) == WANTED


@pytest.mark.parametrize(
    ("graph", "text", "options", "words"),
    [
        (PEOPLE, GERMAN, "", "Pass --delimiter ';', and --decimal-comma"),
        (MATRIX, "a;b\n1;2\n", "", "Pass --delimiter ';'"),
        (PEOPLE, GERMAN, "--delimiter ;", "'1,5' in data row 1, which is not a number. Pass --decimal-comma"),
        (MATRIX, "a;b\n1.234;2\n", "--delimiter ; --decimal-comma", "'1.234' in data row 1"),
        (MATRIX, "a,b\n1,5%\n", "", "column 'b' has '5%'"),
        (MATRIX, "a,b\n1,2\n3\n", "", "the row '3' has 1 cells"),
        (MATRIX, "Report\na,b\n1,2\n", "", "no title"),
        (MATRIX, "1,2\n3,4\n", "", "first row holds numbers"),
        (MATRIX, ",a\n0,4\n", "", "column 1 has no name"),
        (MATRIX, "sep=;\na;b\n1;2\n", "--delimiter ;", "Excel's `sep=`"),
        (MATRIX, "a\n1,5\n", "", "--delimiter ';' and --decimal-comma"),
        (MATRIX, "a,b\n", "", "no rows of data"),
        (MATRIX, "", "", "it is empty"),
        (PEOPLE, "Report,,,\n" + CLEAN, "", "if that is a title"),
        (MATRIX, "a,b,c\n1,2,3\n", "", "--columns"),
        (MATRIX, "a,b\n1,2\n", "--columns a,c", "no column 'c'"),
        (MATRIX, "a,b\n1,2\n", "--delimiter ;;", "--delimiter wants"),
        (MATRIX, "a,b\n1,2\n", "--encoding klingon", "--encoding wants"),
        (MATRIX, "a,b\n1,2\n", "t.csv", "one table"),
        (PEOPLE, CLEAN, "--encoding ascii", "not ASCII text"),
        (PEOPLE, CLEAN.replace("zip", "Zip"), "", "no column 'zip'. Did you mean 'Zip'"),
        (PEOPLE, CLEAN.replace(",2,", ",,"), "", "column 'id', holds a missing entry"),
        (PEOPLE, CLEAN.replace(",2,", f",{2**64},"), "", "outside int64"),
    ],
    ids=lambda value: value[:12],
)
def test_a_wrong_csv_file_gets_its_cause(cli, graph, text, options, words):
    write_model(graph)
    Path("t.csv").write_text(text, "utf-8")
    result = cli(f"run m.onnx t.csv {options}")
    assert (result.status, result.out) == (1, "")
    assert words in result.err


def test_a_missing_value_in_a_lone_column_keeps_its_row(cli):
    write_model("g (float[n] x) => (float[n] y) { y = Identity(x) }")
    pd.DataFrame({"x": [1, None, 3]}).to_csv("t.csv", index=False)
    assert values(cli("run m.onnx t.csv --json")) == {"y": [1, "NaN", 3]}


def test_tables_feed_a_matrix(cli):
    write_model(MATRIX)
    frame = pd.DataFrame({"a": [1, 3], "b": [2.5, 4]}, index=[7, 5])
    frame.to_csv("t.csv", index=False)
    Path("day=1").mkdir()
    frame.to_parquet("day=1/t.parquet")
    for file in ("t.csv", "x=t.csv", "day=1/t.parquet"):
        assert values(cli(f"run m.onnx {file} --json")) == {"y": [[1, 2.5], [3, 4]]}
        assert values(cli(f"run m.onnx {file} --columns b,a --json")) == {"y": [[2.5, 1], [4, 3]]}
    assert not cli("bench m.onnx t.csv --seconds 0.01 --no-compare --json").json["inputs"]["x"]["made_up"]


def test_categories_in_a_parquet_file_stay_categories(cli):
    frame = pd.DataFrame({"zip": ["1", "2"], "id": [30, 10], "floor area": [1.5, None]}).astype("category")
    frame.to_parquet("t.parquet")
    write_model(MATRIX)
    assert "column 'id', holds categories" in cli("run m.onnx t.parquet --columns id,zip").err
    write_model(PEOPLE)
    assert values(cli("run m.onnx t.parquet --json")) == WANTED | {"i": [30, 10], "z": [["1"], ["2"]]}


def test_npz_and_json_name_their_inputs(cli):
    write_model(ADD)
    np.savez("all.npz", y=[[1, 2]], x=[[10, 20]])
    np.savez("pickled.npz", x=np.array([{}]))
    Path("all.json").write_text('{"x": [[10, 20]], "y": [[1, 2]]}', "utf-8-sig")
    Path("y.json").write_text('{"y": [[1, 2]]}')
    Path("list.json").write_text("[[1, 2]]")
    Path("x.csv").write_text("a,b\n10,20\n")
    for files in ("all.npz", "all.json", "x.csv y.json"):
        assert values(cli(f"run m.onnx {files} --json")) == {"z": [[11, 22]]}
    assert "'y' is given twice" in cli("run m.onnx all.npz y.json").err
    assert "NAME=list.json" in cli("run m.onnx list.json").err
    assert "pickled objects" in cli("run m.onnx pickled.npz").err
    assert "no input left" in cli("run m.onnx all.npz x.csv").err
    assert "none is given" in cli("run m.onnx all.npz --columns a,b").err


def test_without_the_extra_the_error_names_the_install_command(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.delitem(sys.modules, "aionn.cli.tables", raising=False)
    monkeypatch.delattr(aionn.cli, "tables", raising=False)
    assert "pip install 'aionn[tables]'" in cli("run m.onnx t.csv").err


def test_saved_text_stays_text(cli):
    write_model("g (string[n] x) => (string[n] y) { y = Identity(x) }")
    changed = ["=1+1", "+49 30", "-x", "@SUM(A1)", "\t=1", " =1", "007", "1e5", "1/2", "MARCH1", "TRUE", "'a"]
    kept = ["cat", "Zürich", 'a,"b"\nc', "B2", "May", "a;=1"]
    np.save("x.npy", changed + kept)
    assert cli("run m.onnx x=x.npy --save y=y.csv").status == 0
    assert rows_of("y.csv") == [["y"], *([f"'{text}"] for text in changed), *([text] for text in kept)]
    assert Path("y.csv").read_bytes().startswith(b"\xef\xbb\xbf")


def test_all_outputs_are_saved_side_by_side(cli):
    write_model("""g (float[n, 2] x) => (float[n, 2] y, int64[n] label, seq(map(string, float)) p) {
        y = Neg(x)
        label = ArgMax<axis = 1, keepdims = 0>(x)
        p = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "yes"]>(x)
    }""")
    np.save("x.npy", [[0.25, 0.1]])
    assert cli("run m.onnx x=x.npy --save out.csv").status == 0
    assert (
        Path("out.csv").read_text()
        == '"y_0","y_1","label","p_no","p_yes"\n-0.25,-0.1,0,0.25,0.10000000149011612\n'
    )
    assert cli("run m.onnx x=x.npy --save y=out.csv --delimiter ; --decimal-comma").status == 0
    assert rows_of("out.csv", delimiter=";") == [["y_0", "y_1"], ["-0,25", "-0,1"]]


def test_what_is_no_table_is_not_saved(cli):
    write_model("g (float[2, 2, 2] x, float[2] a, float[3] b) => (float[2, 2, 2] x) {}")
    assert "use .json" in cli("run m.onnx --save out.csv").err
    write_model("g (float[2] a, float[3] b) => (float[2] a, float[3] b) {}")
    assert "rows differ" in cli("run m.onnx --save out.csv").err
    assert not Path("out.csv").exists()


def test_inspect_shows_the_name_and_the_metadata(cli):
    model = write_model(MATRIX)
    onnx.helper.set_model_props(model, {"author": "Ada"})
    onnx.save(model, "m.onnx")
    shown = cli("inspect m.onnx --name churn --json").json
    assert (shown["model"], shown["metadata"]) == ("churn", {"author": "Ada"})
    assert "Ada" in cli("inspect m.onnx").out
    assert "Loaded churn" in cli("run m.onnx --name churn").out
