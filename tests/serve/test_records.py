"""Records by column name, for models of tables."""

import numpy as np
import orjson
import pandas as pd
import pytest
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from aionn.serve import create_app
from tests.serve.helpers import client_of, refusal, rows_model, scaler

PREDICT = "/v2/models/m/predict"


@pytest.fixture
async def matrix(engine):
    return client_of(create_app({"m": await engine.load(rows_model("Log"), columns=["b", "a"], batch=True)}))


@pytest.mark.parametrize("count", [3, 3000])
async def test_a_classifier_answers_records_as_scikit_learn_does(engine, count):
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {"floor area": random.random(3000, np.float32), "city": random.choice(["Oslo", "a],{"], 3000)}
    )
    table.loc[::3, "floor area"] = np.nan
    steps = make_column_transformer((SimpleImputer(), [0]), (OneHotEncoder(), [1]))
    pipeline = make_pipeline(steps, LogisticRegression()).fit(table, random.choice(["no", "yes"], 3000))
    client = client_of(create_app({"m": await engine.load(to_onnx(pipeline, table[:1]))}))
    records = table[:count].assign(id=range(count))[["id", "city", "floor area"]].to_json(orient="records")
    predictions = (await client.post(PREDICT, content=f'{{"records": {records}}}')).json()["predictions"]
    chances = [[each["output_probability"][label] for label in ("no", "yes")] for each in predictions]
    np.testing.assert_allclose(chances, pipeline.predict_proba(table[:count]), atol=1e-5)
    assert [each["output_label"] for each in predictions] == pipeline.predict(table[:count]).tolist()


async def test_a_matrix_takes_its_columns_by_name_and_the_answer_is_strict_json(matrix):
    answer = await matrix.post(PREDICT, json={"id": "r", "records": [{"a": 0, "b": 1}, {"b": None, "a": 1}]})
    assert orjson.loads(answer.content) == {
        "model_name": "m",
        "model_version": "1",
        "id": "r",
        "predictions": [{"y": [0, "-Infinity"]}, {"y": ["NaN", 0]}],
    }


@pytest.mark.parametrize(
    ("records", "reason"),
    [
        ([], "no record"),
        ([[1, 2]], "must be an object"),
        ([{"a": 1}], "no column 'b'"),
        ([{"a": 1, "b": 2}, {"a": 1}], "records 0 and 1 has the column 'b'"),
        ([{"a": 1, "b": "2"}], "column 'b'"),
        ([{"a": 1, "b": {}}], "column 'b'"),
        ([{"a": 1, "b": [2]}], "column 'b'"),
    ],
)
async def test_wrong_records_are_named(matrix, records, reason):
    assert reason in refusal(await matrix.post(PREDICT, json={"records": records}), 400)


@pytest.mark.parametrize(("model", "record"), [(rows_model(), {"a": 1, "b": 2}), (scaler(1), {"a": 1})])
async def test_the_keys_of_a_record_never_go_by_position(engine, model, record):
    client = client_of(create_app({"m": await engine.load(model)}))
    assert "--columns" in refusal(await client.post(PREDICT, json={"records": [record]}), 400)
