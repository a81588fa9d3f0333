# @package _global_
# The published metrics that fit whole learners, on the set-aside trials: in sample as their papers do, and with the train rows.
defaults: [benchmark_set_aside]

sweep:
  metric: [plugin_x, plugin_dr, plugin_r, cfcv]
  nuisance: [stack_in_sample, stack_pooled]
  rule: [best]
