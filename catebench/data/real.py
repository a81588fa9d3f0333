"""Tables without a true effect: the user's own, and published studies."""

from typing import Any, Literal

from catebench.data.downloads import SHIPPED, fetch_file
from catebench.data.tables.roles import ReadOptions, Roles
from catebench.errors import NotApplicable, UserError
from catebench.parameters import Count
from catebench.registry import generators
from catebench.types import Draw

Name = str | int
Names = list[Name] | Name
Label = str | bool | int | float
_HillstromArm = Literal["mens", "womens"]

DECIMAL_MARKS: dict[str | None, str] = {"point": ".", ".": ".", "comma": ",", ",": ","}


@generators.register("file", has_truth=False, arm_key="treated")
def load_file(
    seed: int,
    *,
    table: Any = None,
    path: str | None = None,
    treatment: Name,
    outcome: Name,
    covariates: Names,
    exclude: Names | None = None,
    categorical: Names | None = None,
    control: Label | None = None,
    treated: list[Label] | Label | None = None,
    propensity: list[float | str] | float | str | None = None,
    weight: Name | None = None,
    cluster: Name | None = None,
    effect: Name | None = None,
    predictions: Names | None = None,
    drop_blank: bool = False,
    blanks: list[Label] | Label | None = None,
    sheet: Name | None = None,
    header_row: Count | None = None,
    separator: str | None = None,
    decimal: Literal["point", "comma", ".", ","] | None = None,
    encoding: str | None = None,
    case_sensitive: bool | Names | None = None,
) -> Draw:
    """Your own table: CSV, TSV, Parquet, Excel or Stata, with the role of each column stated."""
    if path is None and table is None:
        raise NotApplicable("data=file needs a value for data.path.")
    if path is not None and table is not None:
        raise UserError("Give the table either as a DataFrame or as data.path, not both.")
    single = {"treatment": treatment, "outcome": outcome, "weight": weight, "cluster": cluster, "effect": effect}
    if isinstance(propensity, str):
        single["propensity"], propensity = propensity, None
    arms = None if treated is None else as_arm_tuple("treated", treated)
    if isinstance(propensity, list):
        if len(propensity) != (arm_count := 1 + len(arms or [None])):
            raise UserError(
                f"data.propensity lists {len(propensity)} values; expected {arm_count}: the control's probability, "
                "then that of each arm of data.treated. One value is an arm's probability within it and the control."
            )
        single |= {f"propensity[{propensity.index(name)}]": name for name in propensity if isinstance(name, str)}
    roles = Roles(
        as_strings(covariates),
        {key: str(name) for key, name in single.items() if name is not None},
        as_strings(predictions),
        as_strings(categorical),
        as_strings(exclude),
        control,
        arms,
        tuple(propensity) if isinstance(propensity, list) else propensity,
    )
    missing = ReadOptions.missing if blanks is None else as_strings(blanks)
    options = ReadOptions(sheet, header_row, separator, encoding, DECIMAL_MARKS.get(decimal), missing=missing)
    case_columns = case_sensitive if isinstance(case_sensitive, bool | None) else as_strings(case_sensitive)
    return _load_table(table if path is None else path, "table", roles, options, drop_blank, case_columns)


def as_arm_tuple(key: str, arms: Any) -> tuple[Any, ...]:
    """Convert the value of the data key ``key``, one arm or a list, to a tuple."""
    if arms == []:
        raise UserError(f"data.{key} is an empty list. Name at least one arm.")
    return tuple(arms) if isinstance(arms, list) else (arms,)


def _load_table(*arguments: Any, **options: Any) -> Draw:
    from catebench.data.tables.loading import load_table  # imports pandas, which listing the options does not need

    return load_table(*arguments, **options)


def as_strings(values: Any) -> tuple[str, ...]:
    return () if values is None else tuple(map(str, values if isinstance(values, list | tuple) else [values]))


_PUBLISHED_OPTIONS = ReadOptions(separator=",", encoding="utf-8", decimal=".")


@generators.register("nsw", has_truth=False)
def load_nsw(seed: int) -> Draw:
    """NSW (LaLonde 1986; Dehejia and Wahba 1999): a job-training trial of 445 men, and their earnings in 1978."""
    roles = Roles(
        ("age", "educ", "black", "hisp", "marr", "nodegree", "re74", "re75"),
        {"treatment": "treat", "outcome": "re78"},
        propensity=185 / 445,
    )
    return _load_table(SHIPPED / "nsw.csv.gz", "nsw", roles, _PUBLISHED_OPTIONS)


@generators.register("nhefs", has_truth=False)
def load_nhefs(seed: int) -> Draw:
    """NHEFS (Hernán and Robins 2020): quitting smoking and weight gain in 1566 adults, observed and not assigned."""
    roles = Roles(
        ("active", "age", "education", "exercise", "race", "sex", "smokeintensity", "smokeyrs", "wt71"),
        {"treatment": "qsmk", "outcome": "wt82_71"},
        categorical=("active", "education", "exercise"),
    )
    return _load_table(SHIPPED / "nhefs.csv.gz", "nhefs", roles, _PUBLISHED_OPTIONS, drop_missing=True)


@generators.register("hillstrom", has_truth=False, arm_key="arm")
def load_hillstrom(
    seed: int,
    *,
    arm: list[_HillstromArm] | _HillstromArm = "mens",
    outcome: Literal["visit", "conversion", "spend"] = "visit",
    folder: str | None = None,
) -> Draw:
    """Hillstrom (2008): a downloaded trial of 64000 customers, who got one of two e-mails or none."""
    roles = Roles(
        ("recency", "history_segment", "history", "mens", "womens", "zip_code", "newbie", "channel"),
        {"treatment": "segment", "outcome": outcome},
        control="No E-Mail",
        treated=tuple(f"{name} E-Mail" for name in as_arm_tuple("arm", arm)),
        propensity=0.5,
    )
    return _load_table(fetch_file("hillstrom.csv", folder)[0], "hillstrom", roles, _PUBLISHED_OPTIONS)
