# @package _global_
# The selector benchmark: 24 scenarios, 32 candidates, and 1000 train and 500 validation rows (IHDP has 560 in all).
# benchmark_tuning and benchmark_set_aside divide the scenarios by whole families.
seed: 1000
replicates: 20

split:
  validation: 0.3333333333333333
  n_test: 2000

sweep:
  data: glob(bench_*)
  learner: [s, t, x, dr, r, zero, constant]
  model: [linear, spline, kernel_ridge, tree, forest, lightgbm]
  first_stage: [boosting]
  metric: [recommended, dr, r, plugin_t]
  nuisance: [auto, boosting]

options:
  model:
    forest: {n_estimators: 100, subsample: 0.632}
  data:
    # For tuning.
    bench_sleeping_pill: {name: sleeping_pill, n: 1500}
    bench_nie_wager_a: {name: nie_wager_a, n: 1500}
    bench_nie_wager_a_quiet: {name: nie_wager_a, n: 1500, noise: 0.25}
    bench_nie_wager_b: {name: nie_wager_b, n: 1500}
    bench_nie_wager_c: {name: nie_wager_c, n: 1500}
    bench_nie_wager_d: {name: nie_wager_d, n: 1500}
    bench_nie_wager_d_noisy: {name: nie_wager_d, n: 1500, noise: 3}
    bench_wager_athey_1: {name: wager_athey_1, n: 1500}
    bench_wager_athey_2: {name: wager_athey_2, n: 1500}
    bench_wager_athey_3: {name: wager_athey_3, n: 1500}
    bench_kennedy: {name: kennedy, n: 1500}
    bench_binary_outcome: {name: binary_outcome, n: 1500}
    bench_huang: {name: huang, n: 1500}
    bench_ihdp: {name: ihdp}
    bench_ihdp_a: {name: ihdp_a}
    bench_acic2016: {name: acic2016, n: 1500}
    # Set aside.
    bench_kunzel_2: {name: kunzel_2, n: 1500}
    bench_kunzel_3: {name: kunzel_3, n: 1500}
    bench_kunzel_6: {name: kunzel_6, n: 1500}
    bench_hahn: {name: hahn, n: 1500}
    bench_caussim: {name: caussim, n: 1500, overlap: 0.5, treated_share: 0.5}
    bench_caussim_weak_overlap: {name: caussim, n: 1500, overlap: 2, treated_share: 0.5}
    bench_curth_a: {name: curth_a, n: 1500}
    bench_curth_d: {name: curth_d, n: 1500}
