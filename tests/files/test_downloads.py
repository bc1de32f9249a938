import gzip
import hashlib
import io
import tarfile
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from cenn.files import downloads

MEMBER = "BSR/BSDS500/data/images/test/1.jpg"


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture
def served_archive(tmp_path, monkeypatch):
    """Serve a small archive from a loopback server, and substitute it for `ARCHIVES`."""
    document_root = tmp_path / "site"
    document_root.mkdir()
    path = document_root / "set.tgz"
    with tarfile.open(path, "w:gz") as archive:
        archive.add(document_root, "BSR", recursive=False)
        member = tarfile.TarInfo(MEMBER)
        member.size = 5
        archive.addfile(member, io.BytesIO(b"photo"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=document_root)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        local_archive = replace(
            downloads.ARCHIVES["bsds500"],
            url=f"http://127.0.0.1:{server.server_port}/set.tgz",
            sha256=hashlib.sha256(path.read_bytes()).hexdigest(),
        )
        monkeypatch.setattr(downloads, "ARCHIVES", {"bsds500": local_archive})
        yield path
        server.shutdown()


def test_fetch_extracts_once_and_reuses_directory(cli, served_archive, tmp_path):
    output_directory = tmp_path / "data"
    for _ in range(2):
        result = cli("fetch", "bsds500", "-o", output_directory)
        assert (result.status, result.out.strip()) == (0, str(output_directory / "BSR"))
        assert (output_directory / MEMBER).read_bytes() == b"photo"
        assert [path.name for path in output_directory.iterdir()] == ["BSR"]
        served_archive.unlink(missing_ok=True)


def test_fetch_with_wrong_checksum_leaves_no_files(cli, served_archive, tmp_path):
    served_archive.write_bytes(served_archive.read_bytes()[:-1])
    result = cli("fetch", "bsds500", "-o", tmp_path / "data")
    assert result.status == 1 and "checksum" in result.err
    assert not list((tmp_path / "data").iterdir())


def test_fetch_uses_mirror_url(cli, served_archive, tmp_path):
    served_archive.rename(served_archive.with_name("moved.tgz"))
    result = cli("fetch", "bsds500", "-o", tmp_path)
    assert result.status == 1 and "404" in result.err and "--url" in result.err
    mirror_url = downloads.ARCHIVES["bsds500"].url.replace("set.tgz", "moved.tgz")
    assert cli("fetch", "bsds500", "-o", tmp_path, "--url", mirror_url).status == 0
    assert (tmp_path / MEMBER).exists()


def test_fetch_uses_local_archive_and_never_overwrites_it(cli, served_archive, tmp_path):
    local_path = tmp_path / "set.tgz"
    local_path.write_bytes(b"something else")
    assert "not the official archive" in cli("fetch", "bsds500", "-o", tmp_path).err
    assert local_path.read_bytes() == b"something else"
    served_archive.replace(local_path)
    assert cli("fetch", "bsds500", "-o", tmp_path).status == 0
    assert local_path.exists() and (tmp_path / MEMBER).exists()


def test_fetch_fills_directory_without_data(cli, served_archive, tmp_path):
    (tmp_path / "BSR").mkdir()
    (tmp_path / "BSR/.gitkeep").touch()
    assert cli("fetch", "bsds500", "-o", tmp_path).status == 0
    assert (tmp_path / MEMBER).exists() and (tmp_path / "BSR/.gitkeep").exists()


@pytest.mark.parametrize("encode", [bytes, gzip.compress])
def test_fetch_accepts_content_encoding(cli, served_archive, tmp_path, monkeypatch, encode):
    def end_headers(handler):
        handler.send_header("Content-Encoding", "gzip")
        SimpleHTTPRequestHandler.end_headers(handler)

    monkeypatch.setattr(QuietHandler, "end_headers", end_headers)
    served_archive.write_bytes(encode(served_archive.read_bytes()))
    assert cli("fetch", "bsds500", "-o", tmp_path).status == 0
    assert (tmp_path / MEMBER).read_bytes() == b"photo"


def test_fetch_unknown_name_lists_valid_names(cli, served_archive):
    result = cli("fetch", "mnist")
    assert result.status == 2 and "bsds500" in result.err
