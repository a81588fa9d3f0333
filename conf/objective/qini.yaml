name: qini
