"""Servers and a browser that tests start for themselves, all on loopback."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError):
            if found := condition():
                return found
        time.sleep(0.1)
    raise TimeoutError(f"still waiting after {seconds} s")


def mlflow_helpers(pid=None):
    """The MLflow helpers of a process, the newest first."""
    ours = ["fitprof.tracking.helper", str(pid or os.getpid())]
    found = [p for p in psutil.process_iter(["cmdline"]) if (p.info["cmdline"] or [])[-2:] == ours]
    return sorted(found, key=psutil.Process.create_time, reverse=True)


def get(url):
    with urllib.request.urlopen(url, timeout=30) as response:
        return response.read()


@contextmanager
def running(command, **options):
    process = psutil.Popen(
        command, **{"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, **options}
    )
    try:
        yield process
    finally:
        family = [process]
        with suppress(psutil.NoSuchProcess):
            family += process.children(recursive=True)
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


@contextmanager
def mlflow_server(folder, store=None):
    port = free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--workers", "1", "--backend-store-uri", store or f"sqlite:///{folder}/server.db"]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with running(command, cwd=folder, env=environment):
        wait_for(lambda: get(f"http://127.0.0.1:{port}/health"))
        yield f"http://127.0.0.1:{port}"


class Gateway(ThreadingHTTPServer):
    """Passes requests on to a real server, unless `fault` is an HTTP status, "silent" or "drop"."""

    daemon_threads = True

    def __init__(self, upstream, fault=None):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.upstream, self.fault = upstream.removeprefix("http://"), fault
        self.upload_delay_s, self.authorizations, self.faults = 0, set(), 0
        self.rule = lambda method, path, body: None  # may give a status and an answer of its own
        self.uri = f"http://127.0.0.1:{self.server_port}"
        self.closed = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.closed.set()
        self.shutdown()
        self.server_close()


class _Forward(BaseHTTPRequestHandler):
    def forward(self):
        gateway, fault = self.server, self.server.fault
        gateway.authorizations.add(self.headers.get("Authorization"))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        gateway.faults += bool(fault)
        if fault in ("silent", "drop"):
            gateway.closed.wait(600 * (fault == "silent"))
            return
        status, answer = fault, b"trouble"
        if not fault and (own := gateway.rule(self.command, self.path, body)):
            status, answer = own[0], json.dumps(own[1]).encode()
        elif not fault:
            time.sleep(gateway.upload_delay_s * (self.command == "PUT"))
            connection = http.client.HTTPConnection(gateway.upstream)
            headers = {"Content-Type": self.headers.get("Content-Type", "text/plain")}
            connection.request(self.command, self.path, body, headers)
            response = connection.getresponse()
            status, answer = response.status, response.read()
            connection.close()
        self.send_response(status)
        self.send_header("Content-Length", str(len(answer)))
        self.send_header("Retry-After", "120")
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_POST = do_PUT = forward

    def log_message(self, *_):
        pass


@contextmanager
def chromium():
    import pytest
    from playwright.sync_api import sync_playwright

    program = next(
        filter(None, map(shutil.which, ("chromium", "google-chrome", "chromium-browser"))), None
    )
    if program is None:
        pytest.skip("needs Chromium on the PATH")
    loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=[loopback_only, "--no-proxy-server"]
        )
