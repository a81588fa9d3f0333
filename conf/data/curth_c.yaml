name: curth_c
n: null # all rows
noise: 0.1
heterogeneity: 0.1 # the paper's rho: 0, 0.1 or 0.3
confounding: 3.0 # 0 is a randomized trial
