name: autoc
