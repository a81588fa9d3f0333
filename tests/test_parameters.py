from typing import Annotated

import pytest

from catebench import UserError
from catebench.parameters import Range, validate_parameter

type Depth = Annotated[int, Range(1, 5)]
type Depths = list[Depth] | None


def test_validation_resolves_type_aliases():
    assert validate_parameter("model.depths", [2.0, 5], Depths) == [2, 5]
    with pytest.raises(UserError, match=r"each item a whole number \(at least 1 and at most 5\) or null, not \[6\]"):
        validate_parameter("model.depths", [6], Depths)
