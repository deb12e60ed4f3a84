"""Classical models, converted with the converters' default settings."""

import lightgbm
import numpy as np
import onnx
import onnxmltools
import pandas as pd
import skl2onnx
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn import compose, ensemble, impute, linear_model, pipeline, preprocessing

DATA = np.random.default_rng(0).standard_normal((200, 4)).astype(np.float32)
LABELS = (DATA[:, 0] > 0).astype(int) + (DATA[:, 1] > 0.5)
BOOSTERS = {
    ("lightgbm", "classifier"): (lightgbm.LGBMClassifier, onnxmltools.convert_lightgbm),
    ("lightgbm", "regressor"): (lightgbm.LGBMRegressor, onnxmltools.convert_lightgbm),
    ("xgboost", "classifier"): (xgboost.XGBClassifier, onnxmltools.convert_xgboost),
    ("xgboost", "regressor"): (xgboost.XGBRegressor, onnxmltools.convert_xgboost),
}


def _by_columns():
    table = pd.DataFrame({"age": DATA[:, 0], "size": DATA[:, 1], "city": (LABELS + 1).astype(str)})
    numbers = pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    columns = compose.make_column_transformer(
        (numbers, ["age", "size"]), (preprocessing.OneHotEncoder(handle_unknown="ignore"), ["city"])
    )
    fitted = pipeline.make_pipeline(columns, linear_model.LogisticRegression()).fit(table, LABELS)
    return skl2onnx.to_onnx(fitted, table[:1])


def _convert(entry):
    if booster := BOOSTERS.get((entry.architecture, entry.head)):
        estimator, convert = booster
        fitted = estimator(n_estimators=5, n_jobs=1).fit(DATA, LABELS)
        return convert(fitted, initial_types=[("x", FloatTensorType([None, 4]))])
    if entry.architecture == "column transformer":
        return _by_columns()
    estimator = {
        "logistic regression": linear_model.LogisticRegression(),
        "random forest": ensemble.RandomForestClassifier(5, random_state=0),
    }[entry.architecture]
    fitted = pipeline.make_pipeline(preprocessing.StandardScaler(), estimator).fit(DATA, LABELS)
    return skl2onnx.to_onnx(fitted, DATA[:1])


def export(entry, path):
    onnx.save(_convert(entry), path)
