"""A plugin whose model logs each fit, and hangs or crashes while a marker file exists in $FAULT_DIRECTORY."""

import os
import time
import warnings
from pathlib import Path

from sklearn.linear_model import Ridge

from catebench import models


class FaultyRidge(Ridge):
    def fit(self, X, y, sample_weight=None):
        directory = Path(os.environ["FAULT_DIRECTORY"])
        with (directory / "fits").open("a") as log:
            print(os.getpid(), file=log)
        print("a fit may print", flush=True)
        warnings.warn("a fit may warn", stacklevel=1)  # so that every comparison of tables covers warnings.csv
        if (directory / "crash").exists():
            os._exit(7)
        hang_marker = directory / "hang after"
        if hang_marker.exists() and len((directory / "fits").read_text().split()) > int(hang_marker.read_text()):
            (directory / f"hanging {os.getpid()}").touch()
            while hang_marker.exists():
                time.sleep(0.05)
        return super().fit(X, y, sample_weight)


@models.register("faulty")
def build_faulty_model():
    return FaultyRidge()
