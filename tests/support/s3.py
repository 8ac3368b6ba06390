"""An S3 server on the loopback address."""

import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock
from urllib.request import Request, urlopen

import fsspec

from lightning_memopt.selfcheck.processes import free_port
from lightning_memopt.waiting import wait_until


@contextmanager
def serving():
    """Yields the variables that send a client to the server, and nowhere else."""
    port = free_port()
    endpoint = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            assert wait_until(lambda: _answers(endpoint), 60), "moto did not start"
            yield {
                "AWS_ENDPOINT_URL": endpoint,
                "AWS_ACCESS_KEY_ID": "test",
                "AWS_SECRET_ACCESS_KEY": "test",
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
                "NO_PROXY": "127.0.0.1",
                "no_proxy": "127.0.0.1",
            }
        finally:
            server.kill()


def make_bucket(endpoint, name):
    urlopen(Request(f"{endpoint}/{name}", method="PUT")).close()


def upload(source, url):
    """Copies a file or a folder."""
    filesystem, top = fsspec.url_to_fs(url)
    for file in filter(Path.is_file, [Path(source), *Path(source).rglob("*")]):
        filesystem.pipe_file(f"{top}/{file.relative_to(source)}".removesuffix("/."), file.read_bytes())
    return url


@contextmanager
def counting(failing=None):
    """Yields the bytes that each request of this process has fetched. The one of that index finds no server."""
    from aiobotocore.client import AioBaseClient
    from botocore.exceptions import EndpointConnectionError

    call, requests = AioBaseClient._make_api_call, []

    async def counted(client, operation, arguments):
        requests.append(0)
        if (index := len(requests) - 1) == failing:
            raise EndpointConnectionError(endpoint_url=client.meta.endpoint_url)
        answer = await call(client, operation, arguments)
        requests[index] = answer["ContentLength"] if operation == "GetObject" else 0
        return answer

    with mock.patch.object(AioBaseClient, "_make_api_call", counted):
        yield requests


def denying():
    """Answers each request as S3 does a user without rights. moto checks none."""
    from botocore.exceptions import ClientError

    refusal = ClientError({"Error": {"Code": "AccessDenied", "Message": "Access Denied"}}, "any")
    return mock.patch("aiobotocore.client.AioBaseClient._make_api_call", side_effect=refusal)


def _answers(endpoint):
    try:
        urlopen(f"{endpoint}/moto-api/data.json").close()
    except OSError:
        return False
    return True


def keys(url):
    """The files below a URL or a path, as they are now."""
    filesystem, root = fsspec.url_to_fs(str(url), skip_instance_cache=True)
    return sorted(name.removeprefix(f"{root}/") for name in filesystem.find(root))


def download(url):
    """Returns a new local copy of the folder."""
    filesystem, root = fsspec.url_to_fs(str(url), skip_instance_cache=True)
    copy = Path(tempfile.mkdtemp(dir="."))
    for key in keys(url):
        (copy / key).parent.mkdir(parents=True, exist_ok=True)
        (copy / key).write_bytes(filesystem.cat_file(f"{root}/{key}"))
    return copy
