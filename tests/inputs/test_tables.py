"""Tables by column name, and the two shapes that are put right: a lone element and a flat column."""

import asyncio
import time
from contextlib import aclosing

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import aionn
from tests.support import fails
from tests.support.models import parse


def nullable(cells):
    return cells if isinstance(cells[0], list) else pd.array(cells)


LIBRARIES = {
    "pandas": lambda columns: pd.DataFrame({name: nullable(cells) for name, cells in columns.items()}),
    "pandas, plain": pd.DataFrame,
    "pandas on Arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "Polars": pl.DataFrame,
    "Arrow": pa.table,
    "Arrow batch": pa.record_batch,
}
BIG = 2**62 + 1
PEOPLE = {"city": ["Zürich", "Oslo"], "note": [[1], [2]], "id": [BIG, 2], "floor area": [1.5, 2.5]}


@pytest.fixture(params=LIBRARIES)
def table(request):
    return LIBRARIES[request.param]


def by_column():
    return parse("""g (float[n, 1] floor_area, int64[n] id, string[n, 1] city)
        => (float[n, 1] a, int64[n] i, string[n, 1] c) {
        a = Identity(floor_area)  i = Identity(id)  c = Identity(city)
    }""")


def echo(kind="float[n, 2]"):
    return parse(f"g ({kind} x) => ({kind} y) {{ y = Identity(x) }}")


def lists(outputs):
    return {name: value.tolist() for name, value in outputs.items()}


async def every_way(model, value):
    results = [await model(value), await model.run(value), await model.execution(value).compute()]
    results.append(await model.execution(value).start_compute())
    async with model.burst() as burst:
        results += [await burst(value), await burst.run(value)]
    async with aclosing(model.map([value, value])) as mapped:
        results += [result async for result in mapped]
    await model.warm_up(value)
    return list(map(lists, results))


@pytest.mark.parametrize("value", [[16000], np.array([16000]), np.array([[16000.0]]), pd.Series([16000])])
async def test_one_element_is_a_scalar(engine, value):
    model = await engine.load(echo("int64"))
    for _ in range(4):
        result = (await model(value))["y"]
        assert (result.shape, result) == ((), 16000)
    for wrong in ([1, 2], np.empty(0, np.int64)):
        with fails("BAD_DATA", match="has shape"):
            await model(wrong)


@pytest.mark.parametrize("kind", [list, np.float32, pd.Series, pl.Series, pa.array])
async def test_a_flat_column_feeds_n_by_one(engine, kind):
    column = kind([1.0, 2.0, 3.0])
    assert lists(await (await engine.load(echo("float[n, 1]")))(column)) == {"y": [[1], [2], [3]]}
    with fails("BAD_DATA", match="one row.*one column"):
        await (await engine.load(echo("float[n, m]")))(column)
    with fails("BAD_DATA", match="has shape"):
        await (await engine.load(echo("float[2, 1]")))(column)


@pytest.mark.parametrize("batch", [False, True])
async def test_columns_feed_inputs_by_name(engine, table, batch):
    model = await engine.load(by_column(), batch=batch, samples=table(PEOPLE))
    wanted = {"a": [[1.5], [2.5]], "i": [BIG, 2], "c": [["Zürich"], ["Oslo"]]}
    assert await every_way(model, table(PEOPLE)) == [wanted] * 8
    assert lists(await model(table(PEOPLE), id=[7, 8])) == wanted | {"i": [7, 8]}


async def test_columns_names_a_matrix(engine, table):
    model = await engine.load(echo(), columns=["b", "a"])
    for columns in ({"a": [1.0], "text": ["x"], "b": [2.0]}, {"b": [2], "a": [1.0]}):
        assert await every_way(model, table(columns)) == [{"y": [[2, 1]]}] * 8
        assert lists(await model(x=table(columns))) == {"y": [[2, 1]]}
    assert lists(await model([[3, 4]])) == {"y": [[3, 4]]}
    with fails("BAD_DATA", match="no column 'b'. Did you mean 'B'"):
        await model(table({"a": [1], "B": [2]}))


async def test_a_labelled_row_in_another_order_is_refused(engine):
    model = await engine.load(echo(), columns=["a", "b"])
    for row in (pd.Series({"a": 1, "b": 2}), pd.Series([1, 2])):
        assert (await model([row]))["y"].tolist() == [[1, 2]]
    with fails("BAD_DATA", match="Pass a table"):
        await model([pd.Series({"b": 2, "a": 1})])


async def test_a_matrix_beside_columns_defaults_and_lists(engine, table):
    graph = """g (float[n, 2] x, float[n, 1] w, float[n, 1] k) => (float[n, 2] y) {
        s = Mul(x, w)  y = Add(s, k)
    }"""
    model = await engine.load(parse(graph, k=np.float32([[100]])), columns=pd.Index(["a", "b"]))
    columns = {"w": [10], "b": [2], "a": [1]}
    assert lists(await model(table(columns))) == {"y": [[110, 120]]}
    assert lists(await model(table(columns | {"k": [0]}))) == {"y": [[10, 20]]}
    model = await engine.load(parse(graph))
    assert lists(await model(table({"w": [10], "x": [[1, 2]], "k": [1]}))) == {"y": [[11, 21]]}


async def test_by_position_another_order_is_refused(engine, table):
    model = await engine.load(echo())
    assert await every_way(model, table({"a": [1], "b": [2]})) == [{"y": [[1, 2]]}] * 8
    swapped = table({"b": [2], "a": [1]})
    for call in (model, model.run, lambda value: model(x=value)):
        with fails("BAD_DATA", match=r"'b', 'a'.*another order: 'a', 'b'.*columns="):
            await call(swapped)
    assert lists(await model(table({"d": [4], "c": [3]}))) == {"y": [[4, 3]]}
    assert lists(await (await engine.load(echo()))(swapped)) == {"y": [[2, 1]]}
    with fails("BAD_DATA", match=r"'a', 'b', 'c'.*columns="):
        await model(table({"a": [1], "b": [2], "c": [3]}))


async def test_a_null_is_nan_for_a_float_and_else_an_error(engine, table):
    model, matrix = await engine.load(by_column()), await engine.load(echo())
    np.testing.assert_equal((await model(table(PEOPLE | {"floor area": [None, 3]})))["a"], [[np.nan], [3]])
    result = await matrix(table({"a": [None, 1.5], "b": [None, None]}))
    np.testing.assert_equal(result["y"], [[np.nan, np.nan], [1.5, np.nan]])
    for name, cells in (("id", [1, None]), ("city", ["a", None])):
        with fails("BAD_DATA", match=f"column '{name}', holds a missing entry.*row 1"):
            await model(table(PEOPLE | {name: cells}))


@pytest.mark.parametrize(
    "convert",
    [lambda frame: frame, pa.table, lambda frame: pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype)],
)
async def test_categories_of_numbers_are_refused_in_a_matrix_only(engine, convert):
    frame = pd.DataFrame({"age": [1.0, 2.0], "x": pd.Categorical([30, 10])})
    for columns in (None, ["age", "x"]):
        with fails("BAD_DATA", match="column 'x', holds categories.*LightGBM.*scikit-learn.*cat.codes"):
            await (await engine.load(echo(), columns=columns))(convert(frame))
    assert lists(await (await engine.load(echo("int64[n, 1]")))(convert(frame))) == {"y": [[30], [10]]}


async def test_a_column_transformer_takes_the_table_that_it_was_fitted_on(engine):
    from skl2onnx import to_onnx
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    frame = pd.DataFrame({"2nd age (y)": np.float32([20, 30, np.nan, 50]), "city": ["a", "b", "a", "b"]})
    steps = make_column_transformer((SimpleImputer(), [0]), (OneHotEncoder(), [1]))
    pipeline = make_pipeline(steps, LogisticRegression()).fit(frame, [0, 0, 1, 1])
    model = await engine.load(to_onnx(pipeline, frame[:1], options={"zipmap": False}), batch=True)
    other = frame.convert_dtypes().iloc[:, ::-1].assign(extra=1)
    results = [await model(value) for value in (frame, other, pl.from_pandas(other), pa.table(other))]
    results.append(await model(**other.drop(columns="extra").set_axis(list(model.inputs)[::-1], axis=1)))
    for result in results:
        np.testing.assert_allclose(result["probabilities"], pipeline.predict_proba(frame), atol=1e-5)


async def test_tables_share_batches(table):
    async with aionn.Engine(threads=1, inline=False) as engine:
        model = await engine.load(by_column(), batch=True)
        tables = [table(PEOPLE | {"id": [index, -index]}) for index in range(64)]
        results = await asyncio.gather(*map(model, tables))
    assert [result["i"].tolist() for result in results] == [[index, -index] for index in range(64)]
    assert max(result.report.batch_size for result in results) > 2


async def test_an_execution_reads_its_table_anew(engine):
    model = await engine.load(echo(), columns=["a", "b"])
    frame = pd.DataFrame({"a": [1.0], "b": [2.0]})
    execution = model.execution(frame)
    frame.insert(0, "c", 9.0)
    gate = aionn.Event()
    started = execution.start_compute_with_dependencies([gate])
    frame["a"] = 5.0
    gate.set()
    assert lists(await started) == {"y": [[5, 2]]}

    gate = aionn.Event()
    started = execution.start_compute_with_dependencies([gate])
    frame.insert(0, "d", 9.0)
    gate.set()
    with fails("BAD_DATA", match="column 'a', was moved"):
        await started


async def test_a_large_table_is_read_beside_the_loop(engine, table):
    rows = 200_000
    model = await engine.load(echo(), columns=["b", "a"])
    large = table({"a": [None, *range(1, rows)], "b": [0.5] * rows})
    await model(table({"a": [None, 1], "b": [0.5, 1]}))
    began, in_all = time.thread_time(), time.process_time()
    result = await model(large)
    assert time.thread_time() - began < (time.process_time() - in_all) / 2
    np.testing.assert_equal(result["y"][:, 1], [np.nan, *range(1, rows)])
    with fails("BAD_DATA", match="missing entry.*row 50000,"):
        await (await engine.load(echo("string[n]")))(table({"x": ["a"] * 50_000 + [None]}))


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (pd.DataFrame(PEOPLE).rename(columns={"city": "City"}), "no column 'city'. Did you mean 'City'"),
        (pd.DataFrame(PEOPLE | {"floor-area": [1, 2]}), "2 columns that could be 'floor_area'"),
        (pd.DataFrame(PEOPLE).rename(columns={"note": "id"}), "2 columns that could be 'id'"),
        (pl.DataFrame(PEOPLE | {"id": [1.5, 2.0]}), "column 'id', holds 1.5"),
        (pl.LazyFrame(PEOPLE), r"\.collect\(\)"),
    ],
)
async def test_a_wrong_table_gets_a_message(engine, value, words):
    with fails("BAD_DATA", match=words):
        await (await engine.load(by_column())).run(value)


async def test_map_refuses_one_table(engine, table):
    with fails("BAD_DATA", match="not one table"):
        (await engine.load(echo("float[n, 1]"))).map(table({"a": [1.0], "b": [2.0]}))


@pytest.mark.parametrize(
    ("source", "columns", "words"),
    [
        (echo(), "ab", "list of names"),
        (echo(), {"a", "b"}, "list of names"),
        (echo(), [], "list of names"),
        (echo(), ["a", "a"], "'a' twice"),
        (echo(), ["a", "b", "c"], "3 names.*Name all 2"),
        (by_column(), ["a"], "one matrix input"),
    ],
    ids=range(6),
)
async def test_wrong_columns_are_refused_at_load(engine, source, columns, words):
    with fails("BAD_DATA", match=words):
        await engine.load(source, columns=columns)
