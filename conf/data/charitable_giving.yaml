name: charitable_giving
n: null # all rows
outcome: gave # or amount
folder: null # a directory with the file; by default it is downloaded
