"""Roles, treatment codings, missing values and covariate types."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from catebench.data.validation import as_sample
from catebench.errors import UserError


@pytest.fixture(params=["frame", "csv", "arrays"])
def load_sample(request, read):
    """The same table, through each entry point."""

    def load_sample(table, **keys):
        if request.param == "arrays":
            return as_sample(table.drop(columns=["w", "y"]), table["w"], table["y"], **keys)[0]
        return read(table if request.param == "frame" else table.to_csv(index=False), **keys).sample

    return load_sample


def recode_treatment(frame, *labels):
    return frame.assign(w=np.resize(np.array(labels, dtype=object), len(frame)))


@pytest.mark.parametrize("labels", [(0.0, 1.0), (False, True), ("FALSE", "true"), ("No", " yes", "no ", "YES")])
def test_usual_codings_are_the_same(load_sample, frame, labels):
    assert_array_equal(load_sample(recode_treatment(frame, *labels)).w, frame["w"])


@pytest.mark.parametrize(("labels", "control"), [((1, 2), 1), (("Holdout", "email"), "holdout"), ((-1, 1), "-1")])
def test_other_codings_need_the_control(load_sample, frame, labels, control):
    with pytest.raises(UserError, match="100 rows.*control=LABEL"):
        load_sample(recode_treatment(frame, *labels))
    assert_array_equal(load_sample(recode_treatment(frame, *labels), control=control).w, frame["w"])
    assert_array_equal(load_sample(recode_treatment(frame, *labels), treated=control).w, 1 - frame["w"])


def test_yaml_false_names_the_label_no(load_sample, frame):
    assert_array_equal(load_sample(recode_treatment(frame, "no", "email"), control=False).w, frame["w"])


def test_three_arms_need_a_pair(load_sample, frame):
    table = recode_treatment(frame, "none", "email", "post")
    for keys in ({}, {"control": "none"}):
        with pytest.raises(UserError, match="'email'.*'none'.*'post'.*control and .*treated"):
            load_sample(table, **keys)
    sample = load_sample(table, control="none", treated="post")
    assert_array_equal(sample.y, table["y"][table["w"] != "email"])
    assert sample.get_arm_sizes() == (67, 66)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"control": "none", "treated": "email"}, "'email.' looks like a typo"),
        ({"control": "nothing", "treated": "email"}, "control must be one of these"),
        ({"control": "none", "treated": "None"}, "different arms"),
    ],
)
def test_wrong_labels(load_sample, frame, keys, message):
    table = recode_treatment(frame, "none", "email")
    table.loc[5, "w"] = "email."
    with pytest.raises(UserError, match=message):
        load_sample(table, **keys)


def test_one_arm(load_sample, frame):
    with pytest.raises(UserError, match="both control and treated"):
        load_sample(frame.assign(w=1))


def test_binary_outcomes(load_sample, frame):
    sample = load_sample(frame.assign(y=np.where(frame["y"] > 1, "Yes", "no")))
    assert_array_equal(sample.y, frame["y"] > 1)
    assert sample.binary
    assert not load_sample(frame).binary


@pytest.mark.parametrize("column", ["w", "y", "model", "weight", "site", "e", "tau"])
def test_missing_values_are_refused_or_dropped_for_all(read, frame, column):
    table = frame.assign(model=frame["age"], other=1.0, weight=2.0, site=np.arange(200) // 2, e=0.5, tau=frame["age"])
    table[column] = table[column].mask(table.index.isin([3, 8]))
    keys = {"predictions": ["model", "other"], "weight": "weight", "cluster": "site", "propensity": "e"}
    with pytest.raises(UserError, match=f"'{column}' is missing in 2 of 200 rows, first in row 5"):
        read(table.to_csv(index=False), effect="tau", **keys)
    draw = read(table, effect="tau", drop_blank=True, **keys)
    for values in (draw.sample.X[:, 0], draw.predictions["model"], draw.truth.effect):
        assert_array_equal(values, frame["age"].drop([3, 8]))
    assert (draw.provenance.excluded_rows["missing"], len(draw.predictions["other"])) == (2, 198)
    assert draw.sample.columns == ("age", "income", "region")


def test_missing_clusters_and_other_indexes_in_arrays(frame):
    X, w, y = frame[["age"]], frame["w"], frame["y"]
    for missing in (None, np.nan, " "):
        with pytest.raises(UserError, match="clusters has 1 missing values, the first at position 199"):
            as_sample(X, w, y, clusters=[*["a", "b"] * 99, "c", missing])
    with pytest.raises(UserError, match="different indexes"):
        as_sample(X.iloc[::-1], w, y)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"covariates": ["incme"]}, "no column 'incme'. Did you mean 'income'"),
        ({"predictions": ["regoin"]}, "data.predictions.*Did you mean 'region'"),
        ({"covariates": ["age", "z*"]}, "no column 'z\\*'"),
        ({"covariates": ["age", "Y"]}, "'y' is both data.outcome and data.covariates"),
        ({"weight": "age", "cluster": "age"}, "both data.weight and data.cluster"),
        ({"covariates": ["age"], "exclude": "age"}, "data.exclude"),
        ({"covariates": ["age"], "categorical": "income"}, "not among data.covariates"),
        ({"covariates": "?"}, "no column that is free"),
        ({"weight": "y", "outcome": "income"}, "in row \\d+, but a weight must be above 0"),
    ],
)
def test_invalid_roles(read, frame, keys, message):
    with pytest.raises(UserError, match=message):
        read(frame, **keys)


def test_wildcards_and_exact_names(read, frame):
    table = frame.assign(W=1.0, m1=0.0, m2=1.0).rename(columns={"income": "pay [$]"})
    draw = read(table, covariates=["region", "pay [*", "*"], predictions="m?", exclude="A*")
    assert draw.sample.columns == ("region", "pay [$]", "W")
    assert list(draw.predictions) == ["m1", "m2"]


@pytest.mark.parametrize("strays", [1, 150])
def test_a_stray_word_never_makes_categories(load_sample, frame, strays):
    table = frame.astype({"income": object})
    table.loc[: strays - 1, "income"] = "unknown"
    with pytest.raises(UserError, match="'income' holds.* 'unknown'"):
        load_sample(table)


@pytest.mark.parametrize("form", ["${}", "{}%", "({})", "{} kg", "2024-01-{}", "{} Jan 2024", "9:{}"])
def test_formatted_numbers_and_dates_never_make_categories(read, frame, form):
    with pytest.raises(UserError, match="'age' holds"):
        read(frame.assign(age=frame["age"].map(form.format)))


def test_configured_missing_values_and_categories(read):
    saved = "x,ward,w,y\n-999,1,0,1\n?,2.0,1,2\n3,2,0,3\n4,3b,1,4\n"
    sample = read(saved, blanks=[-999, "?"], categorical="ward").sample
    assert_array_equal(sample.X, [[np.nan, 0], [np.nan, 1], [3, 1], [4, 2]])
    assert sample.categorical == (1,)


def test_ids_are_not_taken_for_covariates(read, frame):
    text, counter = frame.assign(id=[f"p{row}" for row in range(200)]), frame.assign(id=range(1000, 1200))
    for table in (text, counter):
        with pytest.raises(UserError, match="'id'.*like an id.*data.exclude"):
            read(table)
    assert read(text, categorical="id").sample.categorical == (2, 3)
    assert read(counter, covariates="id").sample.X[0, 0] == 1000


def test_pandas_types(read):
    table = pd.DataFrame(
        {
            "count": pd.array([1, None, 3, 4], "Int64"),
            "flag": [True, None, False, True],
            "ward": pd.Categorical([7, 5, None, 7]),
            "w": pd.array([False, True, False, True], "boolean"),
            "y": pd.Categorical([0, 1, 1, 0]),
        }
    ).set_axis(list("aabb"))
    sample = read(table).sample
    assert_array_equal(sample.X, [[1, 1, 1], [np.nan, np.nan, 0], [3, 0, np.nan], [4, 1, 1]])
    assert (sample.categorical, sample.y.tolist()) == ((2,), [0, 1, 1, 0])
    with pytest.raises(UserError, match="dates"):
        read(table.assign(count=pd.Timestamp("2024-01-01")))


def test_an_arm_needs_five_rows(command, small, frame, on_file):
    status, _, error = command(*small, *on_file(frame.assign(w=(frame.index < 4).astype(int))))
    assert status == 2
    assert all(substring in error for substring in ("Too few", "196 control and 4 treated"))
    assert command(*small, *on_file(frame.assign(w=(frame.index < 6).astype(int))))[0] == 0


@pytest.mark.parametrize(
    ("labels", "category_count"),
    [
        (["AA", "Aa", "aa"], 3),
        (["AABB", "AaBb", "aabb"], 3),
        (["aB", "Ab"], 2),
        (["Paris", "paris", "PARIS", "Lyon"], 2),
        (["McDonald", "MCDONALD", "New York", "New york"], 2),
        (["M"] * 40 + ["m", "F"], 2),
    ],
)
def test_letter_case_separates_codes_but_not_words(load_sample, frame, labels, category_count):
    table = frame.assign(region=np.resize(labels, 200))
    assert len(np.unique(load_sample(table).X[:, 2])) == category_count


def test_ambiguous_letter_case_names_its_key(read, frame):
    table = frame.assign(region=np.resize(["A", "a", "B"], 200), site=np.resize(["aB", "Ab", "ab", "c"], 200))
    with pytest.raises(UserError, match="'A' and 'a'.*data.case_sensitive"):
        read(table, cluster="site")
    for setting, counts in [(True, (3, 4)), (False, (2, 2)), ("site", (2, 4))]:
        sample = read(table, cluster="site", case_sensitive=setting).sample
        assert (len(np.unique(sample.X[:, 2])), len(np.unique(sample.clusters))) == counts
    assert as_sample(table[["age"]], table["w"], table["y"], clusters=table["site"])[0].clusters.max() == 3


def test_the_summary_counts_every_row_and_names_no_cluster(read):
    rows = ["Paris,1,id7,None,1"] * 10 + ["paris,,ID7 ,Email,0", "Lyon,2,id8,Email,1", "Lyon,2,id8,Post,1"]
    saved = "\n".join(["Our trial", "city,x,site,w,y", *rows, "", "Lyon,2,id8,Email,", "Lyon,2,id8,,1", "Total,9,,,13"])
    keys = {"control": "none", "treated": "email", "cluster": "site", "drop_blank": True, "case_sensitive": False}
    assert [tuple(row.values()) for row in read(saved, **keys).provenance.to_rows()] == [
        ("used_rows", "table.csv", None, None, None, 12),
        ("encoding", None, None, None, "utf-8", 12),
        *(("excluded_rows", None, None, None, reason, 1) for reason in ("title", "empty", "footer", "other_arm")),
        ("excluded_rows", None, None, None, "missing", 2),
        ("arm", "w", "control", None, "None", 10),
        ("arm", "w", "treated", None, "Email", 2),
        ("column", "w", "treatment", "categorical", None, 1),
        ("column", "y", "outcome", "binary", None, 1),
        ("column", "site", "cluster", "categorical", None, 0),
        ("merged_label", "site", "cluster", "categorical", "other labels", 1),
        ("column", "city", "covariate", "categorical", None, 0),
        ("merged_label", "city", "covariate", "categorical", "'paris' -> 'Paris'", 1),
        ("column", "x", "covariate", "numeric", None, 1),
    ]
