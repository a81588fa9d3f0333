# @package _global_
# Metric x nuisance protocol x noise on the default pool: do in-sample nuisances on noiseless outcomes degrade the R-loss?
replicates: 20

data:
  n: 1500

split:
  n_test: 2000

sweep:
  data: [acic2016, nie_wager_b, nie_wager_d]
  data.noise: [0, 1]
  first_stage: [light]
  metric: [dr, r, plugin_t]
  nuisance: [boosting]
  nuisance.protocol: [in_sample, crossfit, train, pooled]
