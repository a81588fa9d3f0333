name: social_pressure
n: null # all rows
arm: neighbors # or self, hawthorne or civic_duty: the letter that is compared with none
folder: null # a directory with the file; by default it is downloaded
