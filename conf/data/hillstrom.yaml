name: hillstrom
n: null # all rows
arm: mens # or womens: the e-mail that is compared with none
outcome: visit # or conversion, or spend
folder: null # a directory with the file; by default it is downloaded
