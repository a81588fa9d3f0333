# @package _global_
# The 8 scenarios of the benchmark that are never tuned on, with seeds of their own, and every published metric.
# Each metric is evaluated under its best protocol here. The plug-ins of whole learners are in benchmark_plug_ins.
defaults: [benchmark]

sweep:
  data: glob([bench_kunzel*, bench_hahn*, bench_caussim*, bench_curth*])
  metric: [recommended, dr, r, plugin_t, plugin_s, ra, ipw, u, matching, dr_switch, dr_cab, tmle, influence, drm,
    factual, factual_ipw, policy_value, policy_value_dr, calibration, blp, qini, autoc, auuc, oracle, random]
  nuisance: [boosting, stack_crossfit, stack_pooled, stack_train, stack_in_sample]
  rule: [best, recommended, q_aggregation, average]

options:
  nuisance:
    stack_crossfit: {outcome: stack, propensity: stack, protocol: crossfit}
    stack_pooled: {outcome: stack, propensity: stack, protocol: pooled}
    stack_train: {outcome: stack, propensity: stack, protocol: train}
    stack_in_sample: {outcome: stack, propensity: stack, protocol: in_sample}
