"""A real S3 server on loopback, MinIO, behind a proxy that can make it misbehave. Tessera goes
through the proxy, and the tests look at what it stored with boto3, directly."""

import http.client
import itertools
import json
import os
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

import checkpoint_format
from product import PATIENCE, ROOT, Run, contents, errors, free_port, wait_for

KEY, SECRET, REGION = "tessera-test", "a+secret/of:the-tests", "eu-test-1"


class Server:
    def __init__(self, folder):
        self.folder, self.port = Path(folder), free_port()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.numbers = itertools.count()
        self.client = self.connect("s3")

    def connect(self, service):
        import boto3  # here, because most tests need no bucket
        import botocore.config
        import botocore.session

        session = botocore.session.Session()
        for file in ("config_file", "credentials_file"):
            session.set_config_variable(file, os.devnull)
        config = botocore.config.Config(proxies={}, retries={"max_attempts": 10})
        keys = boto3.Session(KEY, SECRET, region_name=REGION, botocore_session=session)
        return keys.client(service, endpoint_url=self.endpoint, config=config)

    def start(self):
        program = shutil.which("minio", path=f"{ROOT}/.deps/minio/bin:{os.environ['PATH']}")
        assert program, "there is no minio; scripts/install-deps.sh tests installs it"
        settings = {
            "HOME": str(self.folder),
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_SITE_REGION": REGION,
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CI_CD": "on",  # reserves less memory
        }
        words = [program, "server", "--quiet", "--address", f"127.0.0.1:{self.port}", "data"]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                words, cwd=self.folder, env=settings, stdout=log, stderr=log
            )
        wait_for(self.is_ready)

    def is_ready(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with suppress(OSError, http.client.HTTPException):
            return self.ask("GET", "/minio/health/cluster")[0] == 200

    def kill(self):
        self.process.kill()
        self.process.wait()

    def ask(self, method, target, headers=(), body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        try:
            connection.request(method, target, body, dict(headers))
            reply = connection.getresponse()
            return reply.status, reply.getheaders(), reply.read()
        finally:
            connection.close()


@dataclass
class Call:
    """A request on its way through the proxy. A rule returns a reply, or None to cut the line."""

    server: Server
    method: str
    target: str
    headers: dict
    body: bytes
    sent: int = 0

    @property
    def key(self):
        return unquote(urlsplit(self.target).path).lstrip("/").partition("/")[2]

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query, keep_blank_values=True))

    def forward(self):
        with suppress(OSError, http.client.HTTPException):
            return self.server.ask(self.method, self.target, self.headers, self.body)

    def forward_ignoring_copies(self):
        """As a server that does not know the header, and so stores the empty body."""
        if "x-amz-copy-source" not in self.headers:
            return self.forward()
        self.server.client.put_object(Bucket=self.target.split("/")[1], Key=self.key)
        return 200, [], b""

    def forward_in_short_pages(self):
        """The server checks Tessera's signature, and is then asked again for two keys a page."""
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        reply = self.forward()
        if not reply or reply[0] != 200 or "list-type" not in self.query:
            return reply
        query = urlencode({"max-keys": 2} | self.query, quote_via=quote)
        target = f"{urlsplit(self.target).path}?{query}"
        request = AWSRequest("GET", self.server.endpoint + target)
        S3SigV4Auth(Credentials(KEY, SECRET), "s3", REGION).add_auth(request)
        return Call(self.server, "GET", target, dict(request.headers), b"").forward()


def error(status, code):
    return status, [], f"<Error><Code>{code}</Code><Message>Planted.</Message></Error>".encode()


class Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        bucket, length = self.server.bucket, int(self.headers.get("content-length", 0))
        headers = {name.lower(): value for name, value in self.headers.items()}
        headers.pop("expect", None)
        call = Call(bucket.server, self.command, self.path, headers, self.rfile.read(length))
        reply = bucket.rule(call) if len(call.body) == length else None
        call.body, call.sent = b"", len(reply[2]) if reply else 0
        bucket.calls.append(call)
        if not reply:
            self.close_connection = True
            self.connection.shutdown(socket.SHUT_RDWR)
            return
        status, headers, body = reply
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PUT = do_POST = do_DELETE = relay

    def handle(self):
        with suppress(OSError):  # Tessera may be killed at any time
            super().handle()

    def log_message(self, *_):
        pass


class Bucket:
    """An empty bucket. `env` leads Tessera to it, and `rule` answers each of its calls."""

    def __init__(self, server, port):
        self.server, self.client = server, server.client
        self.name = f"bucket-{next(server.numbers)}"
        self.client.create_bucket(Bucket=self.name)
        self.rule, self.calls = Call.forward, []
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": REGION,
            # Whatever Tessera makes of the settings, no request leaves this host.
            "https_proxy": f"http://127.0.0.1:{port}",
            "no_proxy": "127.0.0.1",
        }

    def url(self, key):
        return f"s3://{self.name}/{key}"

    def limit_keys(self, prefixes, lists_all):
        """Gives Tessera keys with the policy of docs/buckets.md."""
        arn, patterns = f"arn:aws:s3:::{self.name}", [f"{prefix}/*" for prefix in prefixes]
        condition = {} if lists_all else {"Condition": {"StringLike": {"s3:prefix": patterns}}}
        actions = ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
        statements = [
            {"Effect": "Allow", "Action": ["s3:ListBucket"], "Resource": [arn]} | condition,
            {"Effect": "Allow", "Action": actions, "Resource": [f"{arn}/{p}" for p in patterns]},
        ]
        keys = self.server.connect("sts").assume_role(
            RoleArn="arn:aws:iam::000000000000:role/any",
            RoleSessionName="test",
            Policy=json.dumps({"Version": "2012-10-17", "Statement": statements}),
        )["Credentials"]
        self.env |= {
            "AWS_ACCESS_KEY_ID": keys["AccessKeyId"],
            "AWS_SECRET_ACCESS_KEY": keys["SecretAccessKey"],
            "AWS_SESSION_TOKEN": keys["SessionToken"],
        }

    def listed(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=self.name, Prefix=prefix
        )
        return [item["Key"] for page in pages for item in page.get("Contents", [])]

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def contents(self, prefix=""):
        return {key.removeprefix(prefix): self.get(key) for key in self.listed(prefix)}

    def upload(self, folder, prefix):
        for path in Path(folder).rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return self.url(prefix)

    def download(self, prefix, folder):
        """As `aws s3 sync` would."""
        for name, data in self.contents(prefix + "/").items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        return folder

    def unfinished_uploads(self):
        """MinIO lists them only by a whole key."""
        keys = {call.key for call in self.calls if call.method == "POST"}
        listings = [self.client.list_multipart_uploads(Bucket=self.name, Prefix=k) for k in keys]
        return [upload["Key"] for listing in listings for upload in listing.get("Uploads", [])]


class Hold:
    """A rule that keeps the first call that `chosen` accepts waiting, and then cuts its line."""

    def __init__(self, chosen, otherwise=Call.forward):
        self.chosen, self.otherwise = chosen, otherwise
        self.reached, self.released = threading.Event(), threading.Event()

    def __call__(self, call):
        if self.reached.is_set() or not self.chosen(call):
            return self.otherwise(call)
        self.reached.set()
        self.released.wait(PATIENCE)

    def wait(self):
        assert self.reached.wait(PATIENCE)


def writes(text):
    return lambda call: call.method == "PUT" and text in call.key


class BucketRun(Run):
    def __init__(self, bucket, folder, prefix="run", **options):
        super().__init__(folder, **options | {"checkpoint_dir": bucket.url(prefix)})
        self.bucket, self.prefix = bucket, prefix

    def train(self, status=0, env=None, **changes):
        return super().train(status, self.bucket.env | (env or {}), **changes)

    def refusal(self, env=None, **changes):
        before = self.bucket.contents(), contents(self.folder)
        (message,) = errors(self.train(2, env, **changes).log)
        assert (self.bucket.contents(), contents(self.folder)) == before
        return message

    def lose_host(self):
        shutil.rmtree(self.folder)
        return self

    def steps(self):
        manifests = [k for k in self.bucket.listed(f"{self.prefix}/step-") if "manifest" in k]
        return [int(key.split("/")[-2][5:]) for key in manifests]

    def url(self, step):
        return self.bucket.url(f"{self.prefix}/step-{step:08}")

    def state(self, step=None):
        name = f"{self.prefix}/step-{step or self.steps()[-1]:08}"
        return checkpoint_format.read(self.bucket.download(name, self.folder.with_name("copy")))


@contextmanager
def running_server(folder):
    server = Server(folder)
    try:
        server.start()
        yield server
    finally:
        server.kill()


@contextmanager
def new_bucket(server):
    ThreadingHTTPServer.request_queue_size = 64
    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as proxy:
        proxy.bucket = Bucket(server, proxy.server_port)
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy.bucket
        finally:
            proxy.shutdown()
