import runpy
from pathlib import Path

import numpy as np
import pytest

DESIGNS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/arm_designs.py"))
MEANS, PROPENSITIES = DESIGNS["MEAN_COLUMNS"], DESIGNS["PROPENSITY_COLUMNS"]


def test_zhou_design_has_its_exact_population_values():
    table = DESIGNS["simulate_zhou"](0, 500_000)
    means = table[MEANS].to_numpy()
    effects = means[:, 1:] - means[:, :1]
    assert means.mean(axis=0) == pytest.approx([1.2603, 1.4502, 1.3050], abs=0.008)
    assert means.max(axis=1).mean() == pytest.approx(2.2526, abs=0.003)
    assert (effects**2).mean() == pytest.approx(2.5631, abs=0.01)
    assert effects.var(axis=0).mean() == pytest.approx(2.5441, abs=0.01)
    assert (table["y"] - means[np.arange(len(table)), table["arm"]]).var() == pytest.approx(4, abs=0.03)
    assert DESIGNS["ARM_DESIGNS"]["confounded, varying"].average_effects == pytest.approx([0.1899, 0.0447], abs=1e-4)


@pytest.mark.parametrize("name", DESIGNS["ARM_DESIGNS"])
def test_design_matches_its_declared_facts(name):
    design = DESIGNS["ARM_DESIGNS"][name]
    table = design.draw(1, 100_000)
    effects = table[MEANS[1:]].to_numpy() - table[MEANS[:1]].to_numpy()
    assert effects.mean(axis=0) == pytest.approx(design.average_effects, abs=0.02)
    assert (effects.std(axis=0).max() > 1e-9) == design.has_heterogeneity
    assert (table["e_0"].nunique() == 1) == design.is_trial
    for propensities, rows in table.groupby(PROPENSITIES):
        assert np.bincount(rows["arm"]) / len(rows) == pytest.approx(propensities, abs=0.01)
