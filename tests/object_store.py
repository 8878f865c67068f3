"""Object stores for the tests: fsspec's memory://, and S3 from a moto server on loopback."""

import contextlib
import itertools
import os
import socket
import subprocess
import sys

import pytest

_SERVER = """
import logging, sys
from moto.server import ThreadedMotoServer

logging.getLogger("werkzeug").setLevel(logging.ERROR)
server = ThreadedMotoServer("127.0.0.1", int(sys.argv[1]), verbose=False)
server.start()
print("ready", flush=True)
sys.stdin.read()  # It ends with the process that started it, even if that one is killed.
"""
_buckets = itertools.count()


def environment_for(endpoint):
    """Every setting that botocore would else look for in the user's files, or ask another host about."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_SESSION_TOKEN": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


@pytest.fixture(scope="session", autouse=True)
def s3_port():
    """All tests have S3 at this port on loopback, so that none can reach another host by naming a URL."""
    with socket.socket() as reserved, pytest.MonkeyPatch.context() as patch:
        # Until the server listens there too, the port refuses every connection.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        for name, value in environment_for(f"http://127.0.0.1:{port}").items():
            patch.setenv(name, value)
        patch.delenv("AWS_PROFILE", raising=False)
        yield port


@pytest.fixture(scope="session")
def s3_server(s3_port):
    pytest.importorskip("s3fs")
    pytest.importorskip("moto")
    command = [sys.executable, "-c", _SERVER, str(s3_port)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        assert server.stdout.readline() == b"ready\n"
        yield


@pytest.fixture
def s3(s3_server):
    """The URL of an empty bucket. The processes that the test starts reach it too."""
    import fsspec

    bucket = f"bucket-{next(_buckets)}"
    fsspec.filesystem("s3").mkdir(bucket)
    return f"s3://{bucket}"


@pytest.fixture
def memory_store():
    """The URL of an empty folder in this process's memory."""
    import fsspec

    url = f"memory://bucket-{next(_buckets)}"
    yield url
    with contextlib.suppress(FileNotFoundError):
        fsspec.filesystem("memory").rm(url, recursive=True)
