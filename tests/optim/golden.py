"""The trajectories that tests/golden/make_golden.py recorded from Caffe2."""

import json
from pathlib import Path

import numpy as np

from ps import caffe2

FOLDER = Path(__file__).parent.parent / "golden"
CASES = {case["name"]: case for case in json.loads((FOLDER / "cases.json").read_text())["cases"]}
POLICIES = json.loads((FOLDER / "lr_policies.json").read_text())["policies"]
# One case passes beta2 to DecayAdagrad to show that nothing uses it.
IGNORED_BETA2 = "ignore:DecayAdagradOptimizer. beta2 has no effect"


class Trajectory:
    """One recorded case: an optimizer's arguments, its gradients and Caffe2's results."""

    def __init__(self, name):
        case = CASES[name]
        self.optimizer = getattr(caffe2, f"{case['optimizer']}Optimizer")(**case["kwargs"])
        self.sparse = case["sparse"]
        with np.load(FOLDER / case["file"]) as file:
            self.data = dict(file)
        self.first = self.data["param0"]

    def gradients(self):
        """Pairs of indices, None if dense, and values."""
        if not self.sparse:
            return [(None, gradient) for gradient in self.data["grads"]]
        cuts = self.data["offsets"][1:-1]
        indices, values = (np.split(self.data[key], cuts) for key in ("indices", "values"))
        return list(zip(indices, values, strict=True))

    def check_weights(self, after_each_step):
        np.testing.assert_allclose(after_each_step, self.data["params"], rtol=1e-5, atol=1e-5)

    def check_state(self, state):
        expected = {key[6:]: self.data[key] for key in self.data if key.startswith("state_")}
        assert state.keys() == expected.keys()
        for symbol, values in expected.items():
            np.testing.assert_allclose(
                np.ravel(state[symbol]), values.ravel(), rtol=1e-4, atol=1e-5
            )
