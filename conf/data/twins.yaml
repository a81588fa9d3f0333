name: twins
n: null # all rows
confounding: 1.0 # 0 is a randomized trial
folder: null # a directory with the file; by default it is downloaded
