import pandas as pd

from catebench.storage.files import encode_csv, read_table


def test_text_stays_text_and_numbers_stay_exact(tmp_path):
    names = ["=1+1", "+x", "-x", "@x", "'x", "NA", "007", "größe", 'a,"b"']
    table = pd.DataFrame({"candidate": names, "score": [-0.1 - 0.2, 1e-300, float("nan"), *range(6)]})
    (tmp_path / "table.csv").write_bytes(encode_csv(table))
    lines = (tmp_path / "table.csv").read_text("utf-8").splitlines()
    assert lines[1:6] == ["'=1+1,-0.30000000000000004", "'+x,1e-300", "'-x,", "'@x,0.0", "''x,1.0"]
    pd.testing.assert_frame_equal(read_table(tmp_path / "table.csv"), table, check_exact=True)
