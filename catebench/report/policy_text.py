"""The summary of a table in its own labels: the average effects, the decision and its gain, and who responds."""

import re
from typing import Any

import numpy as np
import pandas as pd

from catebench.config.record import get_section
from catebench.evaluation.leaderboard import group_contrasts
from catebench.evaluation.subgroups import PREDICTED_EFFECT
from catebench.report.blocks import capitalize_first, format_count, format_name_list
from catebench.report.input_text import format_data_name, get_input_rows
from catebench.report.verdict_text import describe_limiting_rows, get_scenarios_without_truth
from catebench.storage.study_directory import StudyResults

_CODE_PATTERN = r"[-+\d.]+|true|false|yes|no|on|off"


class TableSummary:
    """The stored results of one table over all its arms, and the sentences that state them.

    Attributes
    ----------
    contrasts : list of str
        The scenario of each treated arm.
    arm_names : list of str
        The control and each treated arm, as they appear in a sentence.
    effect_scale : int
        100 if effects are shown in percentage points, or else 1.
    """

    def __init__(self, study: StudyResults, data: str) -> None:
        self.study, self.data, self.name = study, data, format_data_name(study, data)
        self.contrasts = group_contrasts(study.table("diagnostics"))[data]
        self.diagnostics = [self.get_rows("diagnostics", contrast).iloc[0] for contrast in self.contrasts]
        self.policy_keys = get_section(study.record, "policy")
        # Format 1 has no table of inputs, and so no arm labels.
        columns, views = get_input_rows(study, data, "column"), self.get_rows("views/names", self.contrasts[0])
        names = {row["role"]: row["name"] for rows in (views, columns) for row in rows.to_dict("records")}
        self.outcome, self.treatment = names.get("outcome", "the outcome"), names.get("treatment", "treatment")
        is_binary = len(columns) and columns.loc[columns["role"] == "outcome", "type"].item() == "binary"
        self.effect_scale = 100 if is_binary else 1
        labels = list(get_input_rows(study, data, "arm").get("label", ()))
        if self.contrasts != [data]:  # an arm whose fits all failed has no contrast
            labels[1:] = [row["arm"] for row in self.diagnostics]
        self.arm_names = [self._format_arm(label) for label in labels] or ["the control", "the treatment"]

    def _format_arm(self, label: str) -> str:
        is_code = re.fullmatch(_CODE_PATTERN, label, re.IGNORECASE)
        return f"{self.treatment} = {label}" if is_code else f"'{label}'"

    def get_rows(self, table: str, data: str | None = None) -> pd.DataFrame:
        """Return the rows of ``table`` for the scenario ``data``, which defaults to the label of all arms."""
        rows = self.study.table(table)
        return rows[rows["data"] == (data or self.data)] if len(rows) else rows

    def get_arm_rows(self, table: str, arm_index: int) -> pd.DataFrame:
        """Return the rows of ``table`` for the treated arm at ``arm_index``, from 0."""
        rows = self.get_rows(table)
        return rows[rows["arm"] == self.diagnostics[arm_index]["arm"]] if len(rows) and self.contrasts[1:] else rows

    def has_heterogeneity(self, arm_index: int) -> bool | None:
        """Return whether the effect of the treated arm at ``arm_index`` is shown to vary, or None without a test."""
        claims = self.get_rows("claims", self.contrasts[arm_index])
        return None if claims.empty or pd.isna(claim := claims["heterogeneity"].iloc[0]) else bool(claim)

    @property
    def title(self) -> str:
        return f"The effect of {self.treatment} on {self.outcome}"

    @property
    def scope(self) -> str:
        counts = get_input_rows(self.study, self.data, "used_rows").get("count", [self.diagnostics[0]["rows"]])
        subsamples = get_input_rows(self.study, self.data, "subsampled_rows").get("count", ())
        sizes = [f"a random {count:,} of " for count in subsamples] + [format_count(count, "row") for count in counts]
        return f"{self.name}, {''.join(sizes)}"

    def build_paragraphs(self) -> dict[str, list[str]]:
        """Return the sentences of the summary by heading."""
        paragraphs = {
            "Average effect": self._describe_average_effects(),
            "Decision": self.describe_decision(),
            "Who responds": self._describe_responders(),
            "Assumptions": self._describe_assumptions(),
        }
        return {heading: sentences for heading, sentences in paragraphs.items() if sentences}

    def _format_effect(self, row: Any, column: str, sign: int = 1) -> str:
        return _format_estimate(row, column, sign * self.effect_scale, " percentage points" * (self.effect_scale > 1))

    def _describe_average_effects(self) -> list[str]:
        sentences = []
        for arm, row in zip(self.arm_names[1:], self.diagnostics, strict=True):
            if pd.isna(row.get("ate")):
                continue
            if row["ate_low"] <= 0 <= row["ate_high"]:
                finding = f"is not shown to change {self.outcome}: the estimate is {self._format_effect(row, 'ate')}"
            else:
                verb, sign = ("raises", 1) if row["ate"] > 0 else ("lowers", -1)
                finding = f"{verb} {self.outcome} by {self._format_effect(row, 'ate', sign)}"
            sentences.append(f"Compared with {self.arm_names[0]}, {arm} {finding}.")
        return sentences

    def describe_decision(self) -> list[str]:
        """State the policy that the intervals support, then its gain. Without a policy, name the key that it needs."""
        if not self.policy_keys:
            return [
                "No advice without a goal.",
                f"To learn whom to treat, set policy.direction=maximize if a higher {self.outcome} is better, "
                "or minimize.",
            ]
        if (rows := self.get_rows("policy")).empty:
            return ["No advice.", "A policy needs the DR scores and a selected candidate of every arm."]
        targeted, has_budget = rows.iloc[0], self.policy_keys.get("budget") is not None
        arms = rows.tail(len(self.arm_names)).reset_index(drop=True)
        best = rows.iloc[1] if has_budget else arms.loc[arms["value"].idxmax()]
        rival = self._format_untargeted(best)
        allocation = f"treat {_format_share(targeted['treated_fraction'])} of rows{self._format_arm_shares(targeted)}"
        allocation += f", at a mean cost of {targeted['mean_cost']:.3g} per row" if targeted["mean_cost"] else ""
        gain, terms = _format_estimate(targeted, "gain", unit=" per row"), self._describe_terms(arms)
        if targeted["gain_low"] > 0:
            finding = f"Without targeting, {rival} scores best. Targeting beats that by {gain}."
            return [f"Target by the predicted effect: {allocation}.", finding, terms]
        finding = f"Targeting would {allocation}. Its further gain is estimated at {gain}."
        if targeted["gain_low"] == targeted["gain_high"]:
            finding = f"Targeting does not differ from {rival}."
        return [*self._describe_untargeted(best, arms, has_budget), finding, terms]

    def _describe_untargeted(self, best: Any, arms: pd.DataFrame, has_budget: bool) -> list[str]:
        """State whether ``best`` is shown to beat the other untargeted policies, and what treatment gains or loses."""
        control, is_treated = arms.iloc[0], best["treated_fraction"] > 0
        if not has_budget:
            others = arms.drop(index=best.name).query("gain_high >= 0")
            contenders = [self._format_untargeted(row) for _, row in others.iterrows()]
        elif is_treated and control["gain_high"] >= 0:
            contenders = ["treating nobody"]
        else:
            contenders = ["every other untargeted option"] * int(best["gain_low"] < 0)
        policy = self._format_untargeted(best)
        if contenders:
            headline = f"No option is shown to be best. {capitalize_first(policy)} scores best without targeting, "
            headline += f"but is not shown to beat {format_name_list(contenders)}."
        else:
            headline = f"{self._format_untargeted(best, is_imperative=True)}. Targeting is not shown to do better."
        sentences = [headline]
        if control["gain_high"] < 0:  # the interval is for the best untargeted policy, whichever that is
            subject = "The best untargeted option" if contenders else capitalize_first(policy)
            sentences.append(f"{subject} beats treating nobody by {_format_estimate(control, 'gain', -1, ' per row')}.")
        elif not (is_treated or contenders or has_budget):
            closest = arms.loc[arms["value"].iloc[1:].idxmax()]
            loss = _format_estimate(closest, "gain", -1, " per row")
            sentences.append(f"{capitalize_first(self._format_untargeted(closest))} would lose {loss}.")
        return sentences

    def _format_untargeted(self, row: Any, is_imperative: bool = False) -> str:
        """Name the policy in ``row`` of ``policy.csv``, which ignores the covariates."""
        treat, give = ("Treat", "Give") if is_imperative else ("treating", "giving")
        if (fraction := row["treated_fraction"]) < 1e-9:
            return f"{treat} nobody"
        if len(used := self._get_arm_fractions(row)) == 1 and fraction > 1 - 1e-9:
            return f"{give} every row {used[0][0]}"
        return f"{treat} {_format_share(fraction)} of rows at random{self._format_arm_shares(row)}"

    def _get_arm_fractions(self, row: Any) -> list[tuple[str, float]]:
        """Return the name and fraction of rows of each treated arm that the policy in ``row`` uses."""
        arms = self.arm_names[1:]
        columns = [f"arm_{index + 1}_fraction" for index in range(len(arms))] if arms[1:] else ["treated_fraction"]
        return [(arm, row[column]) for arm, column in zip(arms, columns, strict=True) if row[column] > 1e-9]

    def _format_arm_shares(self, row: Any) -> str:
        if len(used := self._get_arm_fractions(row)) > 1:
            return f" ({', '.join(f'{_format_share(fraction)} with {arm}' for arm, fraction in used)})"
        return f" (giving them {used[0][0]})" if used else ""

    def _describe_terms(self, arms: pd.DataFrame) -> str:
        """State the value, costs and budget that define a gain."""
        keys, costs = self.policy_keys, arms["mean_cost"].iloc[1:]
        change = "rise" if keys.get("direction") == "maximize" else "fall"
        sentence = f"Gains count a {change} of 1 in {self.outcome} as worth {keys.get('value', 1):,.10g}"
        if not costs.any():
            return f"{sentence}, and treatment as free."
        items = [f"{cost:,.4g} for {arm}" for cost, arm in zip(costs, self.arm_names[1:], strict=True)]
        items = items if costs.round(12).nunique() > 1 else [f"{costs.iloc[0]:,.4g}"]
        budget = "" if keys.get("budget") is None else f" The budget is {keys['budget']:,.10g} per row, treated or not."
        return f"{sentence}, net of the cost of treating a row (on average {', '.join(items)}).{budget}"

    def _describe_responders(self) -> list[str]:
        findings = {index: self.has_heterogeneity(index) for index in range(len(self.contrasts))}
        sentences = [self._describe_variation(index) for index, finding in findings.items() if finding]
        if arms := [self.arm_names[index + 1] for index, finding in findings.items() if finding is False]:
            subject = f"the effect of {' or '.join(arms)}" if len(arms) < len(findings) else "the effect"
            sentences.append(f"No group is shown to respond differently, though {subject} may still vary.")
        return sentences

    def _describe_variation(self, arm_index: int) -> str:
        """State the extreme groups of the strongest covariate, or else of the predicted effect."""
        subject = f"The effect of {self.arm_names[arm_index + 1]} on {self.outcome}"
        if len(rows := self.get_arm_rows("subgroups", arm_index)):
            quantiles, groups = rows[rows["by"] == PREDICTED_EFFECT], rows[rows["by"] != PREDICTED_EFFECT]
            if len(groups):
                name, *others = groups["by"].unique()
                is_higher_better = self.policy_keys.get("direction") != "minimize"
                ordered = groups[groups["by"] == name].sort_values("effect", ascending=is_higher_better, kind="stable")
                name = f"column {name}" if name.isdecimal() else name
                estimates = [
                    f"{self._format_effect(row, 'effect')} where {name} is {row['group']}"
                    for _, row in ordered.iloc[[-1, 0][: len(ordered)]].iterrows()
                ]
                suffix = f" It also varies with {format_name_list(others)}." if others else ""
                return f"{subject} varies with {name}. It is {', and '.join(estimates)}.{suffix}"
            top, bottom = quantiles.iloc[-1], quantiles.iloc[0]
            if top["effect_low"] > bottom["effect_high"]:
                return (
                    f"{subject} is {self._format_effect(top, 'effect')} in the {top['group']} of rows by predicted "
                    f"effect, and {self._format_effect(bottom, 'effect')} in the {bottom['group']}."
                )
        return f"{subject} appears to vary, but no group is shown to differ."

    def _describe_assumptions(self) -> list[str]:
        if self.diagnostics[0]["stated_propensity"]:
            sentences = [f"The results assume that {self.treatment} was assigned at random, with the stated chances."]
        else:
            sentences = [
                f"The results assume that the covariates include everything that affects both {self.treatment} and "
                f"{self.outcome}. The data cannot confirm that."
            ]
        for arm, row in zip(self.arm_names[1:], self.diagnostics, strict=True):
            sentences += describe_limiting_rows(row, arm if self.contrasts[1:] else "")
        return list(dict.fromkeys(sentences))


def build_table_summaries(study: StudyResults) -> list[TableSummary]:
    """Build the summary of each table without a truth."""
    scenarios, tables = set(get_scenarios_without_truth(study)), group_contrasts(study.table("diagnostics"))
    return [TableSummary(study, data) for data, contrasts in tables.items() if contrasts[0] in scenarios]


def _format_estimate(row: Any, column: str, scale: float = 1, unit: str = "") -> str:
    """Format ``scale`` times ``row[column]`` with its interval, to two significant digits of the half-width."""
    low, high = sorted(scale * row[f"{column}_{bound}"] for bound in ("low", "high"))
    decimals = 1 - int(np.floor(np.log10((high - low) / 2))) if 0 < high - low < np.inf else np.inf
    spec = f",.{max(decimals, 0)}f" if decimals < 8 else ".3g"
    value, low, high = (
        format(number, spec).replace("-", "−") if number else "0" for number in (scale * row[column], low, high)
    )
    return f"{value}{unit} (95% interval {low} to {high})"


def _format_share(fraction: float) -> str:
    return "under 1%" if 0 < fraction < 0.01 else "over 99%" if 0.99 < fraction < 1 - 1e-9 else f"{fraction:.0%}"
