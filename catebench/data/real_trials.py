"""Published randomized trials, downloaded on first use. Covariates that are measured after treatment are omitted."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np

from catebench.data.downloads import fetch_file
from catebench.data.real import as_arm_tuple
from catebench.data.tables.roles import ReadOptions, Roles
from catebench.errors import UserError
from catebench.registry import generators
from catebench.types import Draw

_Letter = Literal["neighbors", "self", "hawthorne", "civic_duty"]

_MISSING_CODE = -999
_WELFARE_COVARIATES = "year age educ sex race born marital childs wrkstat hrs1 income res16 partyid polviews attblack"
_SOCIAL_PRESSURE_COVARIATES = "sex yob g2000 g2002 p2000 p2002 p2004 hh_size p2004_mean g2004_mean"
_CHARITABLE_COVARIATES = (
    "hpa freq years mrm2 dormant female couple nonlit cases perbush red0 redcty pwhite pblack page18_39 ave_hh_sz "
    "median_hhincome powner psch_atlstba pop_propurban"
)
_JOB_CORPS_COVARIATES = (
    "female age white black hispanic educ geddegree hsdegree english cohabmarried haschild everwkd mwearn hhsize "
    "educmum educdad welfarechild health smoke alcohol"
)
_ACTG_COVARIATES = "age wtkg hemo homo drugs karnof oprior z30 preanti race gender str2 symptom cd40 cd80"
_ACTG_ARMS = ("zdv", "zdv_ddi", "zdv_ddc", "ddi")  # in the order of the column `arms`


@generators.register("welfare", has_truth=False)
def load_welfare(seed: int, *, folder: str | None = None) -> Draw:
    """GSS (Green and Kern 2012): a downloaded survey experiment on the wording of a question about welfare."""
    roles = Roles(
        tuple(_WELFARE_COVARIATES.split()),
        {"treatment": "wording", "outcome": "y", "propensity": "propensity"},
        control="welfare",
        treated=("assistance",),
        categorical=("race", "marital", "wrkstat", "partyid"),
    )
    return _load_trial("welfare", "welfare.rda", folder, _read_welfare, roles)


@generators.register("social_pressure", has_truth=False, arm_key="arm")
def load_social_pressure(
    seed: int,
    *,
    arm: list[_Letter] | _Letter = "neighbors",
    folder: str | None = None,
) -> Draw:
    """Gerber, Green and Larimer (2008): a downloaded trial of letters to 180002 households, and their turnout."""
    roles = Roles(
        tuple(_SOCIAL_PRESSURE_COVARIATES.split()),
        {"treatment": "treatment", "outcome": "voted", "cluster": "hh_id"},
        control="Control",
        treated=tuple(name.replace("_", " ").title() for name in as_arm_tuple("arm", arm)),
        propensity=1 / 6,  # each letter has 1/9 of the households, and the control arm 5/9
    )
    file_name = "GerberGreenLarimer_APSR_2008_social_pressure.csv.gz"
    return _load_trial("social_pressure", file_name, folder, _read_social_pressure, roles)


@generators.register("charitable_giving", has_truth=False)
def load_charitable_giving(
    seed: int, *, outcome: Literal["gave", "amount"] = "gave", folder: str | None = None
) -> Draw:
    """Karlan and List (2007): a downloaded trial of a matching grant in letters to 50083 previous donors."""
    column = {"gave": "out_gavedum", "amount": "out_amountgive"}[outcome]
    roles = Roles(
        tuple(_CHARITABLE_COVARIATES.split()), {"treatment": "treatment", "outcome": column}, propensity=2 / 3
    )
    return _load_trial("charitable_giving", "charitable.rda", folder, _read_charitable_giving, roles)


@generators.register("job_corps", has_truth=False)
def load_job_corps(
    seed: int, *, outcome: Literal["earny4", "earny3", "earny2"] = "earny4", folder: str | None = None
) -> Draw:
    """Job Corps (Schochet, Burghardt and McConnell 2008): a downloaded trial of 9240 applicants, and their earnings."""
    single = {"treatment": "assignment", "outcome": outcome, "propensity": "propensity"}
    return _load_trial(
        "job_corps", "JC.RData", folder, _read_job_corps, Roles(tuple(_JOB_CORPS_COVARIATES.split()), single)
    )


@generators.register("actg175", has_truth=False)
def load_actg175(
    seed: int,
    *,
    arm: Literal["others", "zdv_ddi", "zdv_ddc", "ddi"] = "others",
    control: Literal["zdv", "zdv_ddi", "zdv_ddc", "ddi"] = "zdv",
    folder: str | None = None,
) -> Draw:
    """ACTG 175 (Hammer et al. 1996): a downloaded trial of four HIV therapies, and the CD4 count at 20 weeks."""
    if arm == control:
        raise UserError(f"data.arm and data.control are both {arm}. Name two different therapies.")
    is_pooled = arm == "others"
    roles = Roles(
        tuple(_ACTG_COVARIATES.split()),
        {"treatment": f"{control}_or_others" if is_pooled else "therapy", "outcome": "cd420"},
        control=control,
        treated=(arm,),
        propensity=0.75 if is_pooled else 0.5,
    )
    return _load_trial("actg175", "ACTG175.txt", folder, _read_actg175, roles)


def _load_trial(unit: str, file_name: str, folder: str | None, read: Callable[[Path], Any], roles: Roles) -> Draw:
    path, checksum = fetch_file(file_name, folder)  # verified on every call, so that a cached parse is never stale
    from catebench.data.tables.loading import load_table  # imports pandas, which listing the options does not need

    draw = load_table(read(path), unit, roles, ReadOptions(), drop_missing=True)
    return replace(draw, provenance=replace(draw.provenance, checksum=checksum, file_name=file_name))


def _read_r_table(path: Path, name: str, columns: list[str]) -> Any:
    """Read numeric ``columns`` of the data frame ``name`` from an R file, with NaN for `_MISSING_CODE`."""
    import rdata

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Missing constructor for R class")  # a tibble is read as a data.frame
        frame = rdata.read_rda(path)[name]
    return frame.rename(columns=str)[columns].astype(float).replace(_MISSING_CODE, np.nan).reset_index(drop=True)


@cache
def _read_welfare(path: Path) -> Any:
    frame = _read_r_table(path, "welfare", [*_WELFARE_COVARIATES.split(), "w", "y"])
    # In 2006, 1518 respondents skipped these questions and all got one wording. They are not a randomized arm.
    is_unrandomized = (frame["year"] == 2006) & frame[["born", "res16"]].isna().all(axis=1)
    return frame.assign(
        wording=frame["w"].map({0: "welfare", 1: "assistance"}).mask(is_unrandomized, "not randomized"),
        polviews=frame["polviews"].where(frame["polviews"] % 1 == 0),  # the file fills some with the mean
        propensity=np.where(frame["year"] == 1987, 2 / 3, 1 / 2),
    )


@cache
def _read_social_pressure(path: Path) -> Any:
    import pandas as pd

    frame = pd.read_csv(path, usecols=[*_SOCIAL_PRESSURE_COVARIATES.split(), "treatment", "voted", "hh_id"])
    votes = ["g2000", "g2002", "p2000", "p2002", "p2004", "voted"]
    return frame.assign(
        treatment=frame["treatment"].str.strip().astype("category"),
        sex=frame["sex"].astype("category"),
        **{name: (frame[name].str.lower() == "yes").astype(float) for name in votes},
    )


@cache
def _read_charitable_giving(path: Path) -> Any:
    return _read_r_table(
        path, "charitable", [*_CHARITABLE_COVARIATES.split(), "treatment", "out_gavedum", "out_amountgive"]
    )


@cache
def _read_job_corps(path: Path) -> Any:
    flagged = ["educ", "hhsize", "educmum", "educdad", "welfarechild", "health", "smoke", "alcohol"]
    columns = [
        *_JOB_CORPS_COVARIATES.split(),
        *(f"{name}mis" for name in flagged),
        "assignment",
        "earny2",
        "earny3",
        "earny4",
    ]
    frame = _read_r_table(path, "JC", columns)
    return frame.assign(
        **{name: frame[name].where(frame[f"{name}mis"] == 0) for name in flagged},  # the file fills them with 0
        propensity=frame.groupby("female")["assignment"].transform("mean"),  # the file lacks the design's rates
    )


@cache
def _read_actg175(path: Path) -> Any:
    import pandas as pd

    frame = pd.read_csv(path, sep=" ")
    therapy = frame["arms"].map(dict(enumerate(_ACTG_ARMS)))
    return frame.assign(
        therapy=therapy, **{f"{arm}_or_others": therapy.where(therapy == arm, "others") for arm in _ACTG_ARMS}
    )
