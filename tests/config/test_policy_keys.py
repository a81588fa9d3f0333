"""The ``policy`` section of a config."""

import pytest

from catebench.config.compose import compose_study
from catebench.errors import UserError
from catebench.storage.provenance import make_record
from catebench.study import Policy


def test_a_study_has_no_policy_by_default():
    study = compose_study([])
    assert study.policy is None
    assert "policy" not in study.definition


def test_a_record_restores_its_policy_and_overrides_change_it():
    study = compose_study(["policy.direction=minimize", "policy.cost=[1,price]", "policy.budget=2"])
    record = make_record(study, {}, {})
    assert compose_study([], record=record).policy == study.policy == Policy("minimize", 1, [1, "price"], 2)
    changed = compose_study(["~policy.budget", "policy.value=30"], record=record)
    assert changed.policy == Policy("minimize", 30, [1, "price"])
    assert make_record(changed, {}, {})["id"] != record["id"]
    assert compose_study(["~policy"], record=record).policy is None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("policy.cost=1", "policy.cost needs policy.direction"),
        ("policy=maximize", "policy is a section"),
        ("policy.direction=up", "policy.direction must be one of maximize, minimize, not 'up'"),
        ("policy.direction=maximize policy.costs=1", "Did you mean 'policy.cost'"),
        ("policy.direction=maximize policy.cost=-1", "policy.cost must be a number .at least 0"),
        ("policy.direction=maximize policy.cost=1,2", "policy.cost cannot be swept"),
        ("policy.direction=maximize policy.value=0", "policy.value must be a number .above 0"),
        ("policy.direction=maximize policy.budget=1", "but policy.cost is 0"),
        ("policy.direction=maximize policy.cost=${data.n}", "does not support"),
    ],
)
def test_invalid_policy_keys_are_rejected(overrides, message):
    with pytest.raises(UserError, match=message):
        compose_study(overrides.split())
