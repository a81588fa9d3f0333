"""Downloads, against a loopback server that stands in for every published URL."""

import csv
import hashlib
import socket
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import pooch
import pytest

from catebench.data import downloads
from catebench.data.downloads import fetch_file, read_file_registry
from catebench.data.semi_synthetic import generate_twins
from catebench.errors import NotApplicable, UserError

CONTENT = b"a,b\n1,2\n"
SHA256 = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def set_base_url(monkeypatch, tmp_path):
    """A function that enables downloads, with every file's URL under `base_url`."""

    def patch_registry(base_url):
        hashes = {name: sha256 for name, (sha256, _) in read_file_registry().items()} | {"table.csv": SHA256}
        files = {name: (sha256, f"{base_url}/{name}") for name, sha256 in hashes.items()}
        monkeypatch.setattr(downloads, "read_file_registry", lambda: files)
        monkeypatch.setattr(downloads, "_unreachable_until", {})
        monkeypatch.setenv("CATEBENCH_DATA", str(tmp_path / "downloads"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("CATEBENCH_OFFLINE", raising=False)

    return patch_registry


@pytest.fixture
def server(set_base_url, tmp_path):
    root, requests = tmp_path / "served", []
    root.mkdir()
    (root / "table.csv").write_bytes(CONTENT)

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=root)) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        set_base_url(url := f"http://127.0.0.1:{http.server_port}")
        yield SimpleNamespace(root=root, requests=requests, url=url)
        http.shutdown()


@pytest.fixture
def unreachable_url(set_base_url):
    """The URL of a loopback port that the test binds, and that refuses connections."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        set_base_url(url := f"http://127.0.0.1:{bound.getsockname()[1]}")
        yield url


def assert_user_error(message, *arguments):
    with pytest.raises(UserError, match=message) as caught:
        fetch_file(*arguments)
    assert not isinstance(caught.value, NotApplicable)


def test_a_file_is_downloaded_once(server, tmp_path):
    assert fetch_file("table.csv") == fetch_file("table.csv") == (tmp_path / "downloads" / "table.csv", SHA256)
    assert (tmp_path / "downloads" / "table.csv").read_bytes() == CONTENT
    assert server.requests == ["/table.csv"]


def test_a_data_set_is_downloaded_on_first_use(server, shared_data):
    (server.root / "Twin_data.csv.gz").write_bytes((shared_data / "twins" / "Twin_data.csv.gz").read_bytes())
    assert len(generate_twins(0).sample) == 11400


def test_a_download_with_a_wrong_checksum_is_discarded(server, tmp_path):
    (server.root / "table.csv").write_text("<html>Sign in</html>")
    assert_user_error("wrong checksum", "table.csv")
    assert not list((tmp_path / "downloads").iterdir())


def test_a_404_does_not_block_other_files(server):
    with pytest.raises(NotApplicable, match="404"):
        fetch_file("ihdp_npci_1.csv")
    assert fetch_file("table.csv")[1] == SHA256


def test_offline_error_names_the_url_and_directory(unreachable_url, tmp_path):
    with pytest.raises(NotApplicable) as caught:
        fetch_file("table.csv")
    assert f"{unreachable_url}/table.csv in {tmp_path / 'downloads'} " in str(caught.value)
    (tmp_path / "downloads" / "table.csv").write_bytes(CONTENT)
    assert fetch_file("table.csv")[1] == SHA256


def test_an_unreachable_host_is_retried_only_after_a_delay(unreachable_url, monkeypatch):
    attempts, download = [], pooch.HTTPDownloader.__call__
    monkeypatch.setattr(pooch.HTTPDownloader, "__call__", lambda *arguments: attempts.append(1) or download(*arguments))
    for now, expected in [(1000, 1), (1001, 1), (2000, 2)]:
        monkeypatch.setattr(downloads, "time", SimpleNamespace(monotonic=lambda now=now: now))
        with pytest.raises(NotApplicable, match="cannot be reached"):
            fetch_file("table.csv")
        assert len(attempts) == expected


def test_offline_mode_makes_no_request(server, monkeypatch):
    monkeypatch.setenv("CATEBENCH_OFFLINE", "1")
    with pytest.raises(NotApplicable, match="CATEBENCH_OFFLINE"):
        fetch_file("table.csv")
    assert server.requests == []


def test_download_directory_that_cannot_be_created(server, monkeypatch):
    monkeypatch.setenv("CATEBENCH_DATA", str(server.root / "table.csv" / "inside"))
    assert_user_error("Set CATEBENCH_DATA", "table.csv")


def test_data_folder_is_read_only(server):
    Path("mine/tables").mkdir(parents=True)
    assert_user_error("data.folder=nowhere is not a directory", "table.csv", "nowhere")
    with pytest.raises(NotApplicable, match=f"Download {server.url}/table.csv and put it in mine"):
        fetch_file("table.csv", "mine")
    Path("mine/tables/table.csv").write_bytes(CONTENT)
    assert (
        fetch_file("table.csv", "mine")
        == fetch_file("table.csv", "mine/tables")
        == (Path("mine/tables/table.csv"), SHA256)
    )
    Path("mine/tables/table.csv").write_bytes(CONTENT[:-2])
    assert_user_error("not the published file", "table.csv", "mine")
    assert server.requests == []


def test_offline_explicit_data_set_is_an_error_and_a_globbed_one_is_skipped(unreachable_url, command, run, small):
    status, _, stderr = command(*small, "data=twins")
    assert status == 2
    assert "Twin_data.csv.gz" in stderr
    candidates = run("data=glob([twins,kennedy])", "learner=s,t").candidates
    assert set(candidates.loc[candidates["status"] == "ok", "data"]) == {"kennedy"}


def test_checksums_and_urls_are_those_of_the_copies_manifest(shared_data):
    with (shared_data / "MANIFEST.tsv").open() as file:
        manifest = {Path(row["file"]).name: (row["sha256"], row["url"]) for row in csv.DictReader(file, delimiter="\t")}
    assert read_file_registry().items() <= manifest.items()
    assert (
        sum(name.startswith(("ihdp_npci_", "lalonde_psid_", "Twin_")) for name in read_file_registry()) == 50 + 10 + 1
    )


@pytest.mark.parametrize("option", ["welfare", "twins", "ihdp_npci,nsw"])
def test_a_dry_run_lists_the_files_and_downloads_nothing(server, command, option):
    status, output, _ = command(
        f"data={option}", "replicates=2", "learner=t", "model=linear", "--dry-run", "--no-cache"
    )
    assert (status, server.requests) == (0, [])
    assert output.count(f"download: {server.url}/") == (2 if "ihdp" in option else 1)
    assert ("fits: 0" in output) == ("nsw" not in option)
