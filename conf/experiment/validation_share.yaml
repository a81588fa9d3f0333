# @package _global_
# Which fraction of 1500 rows should be held out? Compare the selected model's root_pehe in validity.csv.
defaults: [benchmark_tuning]
replicates: 6

sweep:
  split.validation: [0.15, 0.3, 0.5]
  learner: [s, t, x, dr, r]
  model: [linear, forest, boosting]
  first_stage: [light]
  metric: [recommended, dr]
  nuisance: [auto]

options:
  model:
    forest: {n_estimators: 50, subsample: 0.5}
