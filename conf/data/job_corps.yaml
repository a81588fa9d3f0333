name: job_corps
n: null # all rows
outcome: earny4 # or earny3 or earny2: weekly earnings in that year
folder: null # a directory with the file; by default it is downloaded
