"""The program under test: it scores readings with a model, and does without when that takes too long."""

import numpy as np
import onnx.parser

import aionn

MODEL = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 21]>
    scorer (float[n, 2] readings) => (float[n] scores) <float[2] weights = {1, -1}> {
        logits = MatMul(readings, weights)
        scores = Sigmoid(logits)
    }""")


class Scorer:
    def __init__(self, model: aionn.CompiledModel, budget: float = 10.0) -> None:
        self.model = model
        self.budget = budget
        self.degraded = False

    async def score(self, first: float, second: float) -> float | None:
        readings = np.array([[first, second]], np.float32)
        try:
            outputs = await self.model.run({"readings": readings}, timeout=self.budget)
        except aionn.MissedDeadlineError:
            return None
        self.degraded = outputs.report.fell_back
        return float(outputs["scores"][0])
