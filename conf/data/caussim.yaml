name: caussim
n: 5000
noise: 0.1
overlap: 1.0 # 0 is a randomized trial, and the paper goes to 2.5, where overlap is minimal
treated_share: 0.1
effect_size: 0.2
