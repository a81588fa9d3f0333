# @package _global_
# The study that benchmarks/speed.py times against scripts on causalml and EconML.
replicates: 4

data:
  n: 3000
  d: 6
  noise: 1.0

split:
  validation: 0.3333333333333333
  n_test: 2000

sweep:
  data: [nie_wager_b, nie_wager_d]
  learner: [s, t, x, dr, r]
  model: [linear, forest, boosting]
  first_stage: [light]
  metric: [dr, r, plugin_t]
  nuisance: [boosting]
