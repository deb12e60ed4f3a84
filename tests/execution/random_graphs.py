"""Random models whose values are all whole numbers in float64, so that any correct plan is exact."""

import itertools

import numpy as np

from tests.support import models

MATRIX = "double[n, 4]"
SMALL_WEIGHT = np.array([[0, 1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 1], [0, 1, 0, -1]], np.float64)
# Large enough for the engine to hold it once for all steps.
TABLE = np.arange(3000 * 4, dtype=np.float64).reshape(3000, 4) % 7 - 3


class Writer:
    """Each motif adds nodes to `lines`, reads matrices in `scope`, and returns the name of a new matrix."""

    def __init__(self, rng):
        self.rng = rng
        self.names = (f"v{index}" for index in itertools.count())

    def node(self, lines, call):
        name = next(self.names)
        lines.append(f"{name} = {call}")
        return name

    def block(self, scope, size, depth):
        lines, scope = [], list(scope)
        motifs = [self.unary, self.binary, self.binary, self.weighted, self.lookup, self.select]
        if depth < 2:
            motifs += [self.rng.choice([self.branch, self.loop, self.scan])]
        for _ in range(size):
            scope.append(self.rng.choice(motifs)(lines, scope, depth))
        return lines, scope

    def pick(self, scope):
        return self.rng.choice(scope[-2:] if self.rng.random() < 0.6 else scope)

    def unary(self, lines, scope, depth):
        return self.node(lines, f"{self.rng.choice(['Neg', 'Abs', 'Relu', 'Identity'])}({self.pick(scope)})")

    def binary(self, lines, scope, depth):
        op_type = self.rng.choice(["Add", "Sub", "Max"])
        return self.node(lines, f"{op_type}({self.pick(scope)}, {self.rng.choice(scope)})")

    def weighted(self, lines, scope, depth):
        return self.node(lines, f"MatMul({self.pick(scope)}, weight)")

    def lookup(self, lines, scope, depth):
        index = self.node(lines, f"Constant<value_int = {self.rng.randrange(3000)}>()")
        return self.node(lines, f"Add({self.pick(scope)}, {self.node(lines, f'Gather(table, {index})')})")

    def select(self, lines, scope, depth):
        source = self.pick(scope)
        positive = self.node(lines, f"Greater({source}, zero)")
        where = self.node(lines, f"Transpose({self.node(lines, f'NonZero({positive})')})")
        picked = self.node(lines, f"GatherND({source}, {where})")
        total = self.node(lines, f"ReduceSum<keepdims = 0>({picked})")
        remainder = self.node(lines, f"Mod<fmod = 1>({total}, five)")
        return self.node(lines, f"Sub({self.pick(scope)}, {remainder})")

    def branch(self, lines, scope, depth):
        total = self.node(lines, f"ReduceSum<keepdims = 0>({self.pick(scope)})")
        condition = self.node(lines, f"Greater({total}, zero)")
        bodies = []
        for attribute in ("then_branch", "else_branch"):
            body, inner = self.block(scope, self.rng.randint(1, 2), depth + 1)
            bodies.append(f"{attribute} = branch () => ({MATRIX} {inner[-1]}) {{ {' '.join(body)} }}")
        return self.node(lines, f"If({condition}) <{', '.join(bodies)}>")

    def loop(self, lines, scope, depth):
        trips = self.node(lines, f"Constant<value_int = {self.rng.randint(0, 3)}>()")
        index, go, carried = itertools.islice(self.names, 3)
        body, inner = self.block([*scope, carried], self.rng.randint(1, 2), depth + 1)
        more = self.node(body, f"Identity({go})")
        header = f"(int64 {index}, bool {go}, {MATRIX} {carried}) => (bool {more}, {MATRIX} {inner[-1]})"
        return self.node(
            lines, f'Loop({trips}, "", {self.pick(scope)}) <body = loop {header} {{ {" ".join(body)} }}>'
        )

    def scan(self, lines, scope, depth):
        state, row, last, rows = itertools.islice(self.names, 4)
        body = []
        following = self.node(body, f"Max({self.node(body, f'MatMul({state}, weight)')}, {row})")
        seen = self.node(body, f"Sub({following}, {row})")
        header = f"(double[4] {state}, double[4] {row}) => (double[4] {following}, double[4] {seen})"
        lines.append(
            f"{last}, {rows} = Scan(start, {self.pick(scope)}) "
            f"<num_scan_inputs = 1, body = scan {header} {{ {' '.join(body)} }}>"
        )
        return rows


def random_model(rng):
    lines, scope = Writer(rng).block(["x", "z"], rng.randint(3, 9), 0)
    outputs = dict.fromkeys([scope[-1], *rng.sample(scope[2:], 2)])
    header = f"g ({MATRIX} x, {MATRIX} z) => ({', '.join(f'{MATRIX} {name}' for name in outputs)})"
    text = " ".join(lines)
    weights = {"weight": SMALL_WEIGHT, "table": TABLE, "zero": 0.0, "five": 5.0, "start": np.zeros(4)}
    return models.parse(f"{header} {{ {text} }}", **{name: w for name, w in weights.items() if name in text})


def random_inputs(rng):
    values = np.random.default_rng(rng.getrandbits(32)).integers(-3, 4, (2, rng.randint(1, 5), 4))
    if rng.random() < 0.2:
        values = -abs(values)  # So that NonZero finds nothing.
    return {"x": values[0].astype(np.float64), "z": values[1].astype(np.float64)}
