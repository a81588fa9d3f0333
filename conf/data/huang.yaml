name: huang
n: null # all rows
noise: 0.1
heterogeneity: 0.1 # the paper's rho: 0, 0.1 or 0.3
confounding: 1.0 # 0 is a randomized trial
hidden: 0.0 # the fraction of the columns that learners do not see
