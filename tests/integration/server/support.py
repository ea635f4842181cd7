import json
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

from click.testing import CliRunner

from integration.cli import main
from integration.server.config import load_config
from tests.bundles import write_mosaic

NECROTIC = "NNNT NNNT TTTT TTTT"
MOSTLY_NECROTIC = "NNNN NNNN NNNN TTTT"
VIABLE = "TTTT TTTT TTTT TTTT"
BLANK = ".... .... .... ...."
SLIDEGRADE = (sys.executable, "-m", "slidegrade")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout_s=120):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Timed out after {timeout_s} s"
        time.sleep(0.05)
    return value


def _format_toml_values(values):
    return "".join(f"{key} = {json.dumps(value, default=str)}\n" for key, value in values.items())


class Facility:
    """A test installation: a slide directory, a model, a state directory and a configuration file."""

    def __init__(self, directory, bundle):
        self.directory, self.bundle = directory, bundle
        self.slides, self.state, self.path = (
            directory / "slides",
            directory / "state",
            directory / "slidegrade.toml",
        )
        self.slides.mkdir(parents=True)
        self.port = find_free_port()
        self.faulty_target = f"faulty://{self.slides}"

    def add_slides(self, *names, layout=NECROTIC):
        return [write_mosaic(self.slides / f"{name}.tif", layout) for name in names]

    def configure(self, server=(), omero=None, **sweep):
        server = {"state_dir": self.state, "port": self.port, "workers": 1, "retry_s": 0.05, **dict(server)}
        sweep = {"name": "nightly", "target": self.faulty_target, "model": self.bundle, **sweep}
        sections = {"[server]": server, "[omero]": omero, "[[sweep]]": sweep}
        self.path.write_text(
            "".join(f"{name}\n{_format_toml_values(values)}" for name, values in sections.items() if values)
        )
        return load_config(self.path)

    def run_command(self, command, *options):
        return CliRunner().invoke(
            main, [command, "--config", str(self.path), *options], catch_exceptions=False
        )

    def run_sweep(self, *options, exit_code=0):
        """Run `slidegrade sweep --json`, and return its results by slide name without the suffix."""
        invocation = self.run_command("sweep", "--json", *options)
        assert invocation.exit_code == exit_code, invocation.output
        results = [json.loads(result) for result in invocation.stdout.splitlines()]
        assert len({result["slide"] for result in results}) == len(results)
        return {result["slide"].removesuffix(".tif"): result for result in results}

    def get_sweep_statuses(self, *options, exit_code=0):
        return {
            name: result["status"] for name, result in self.run_sweep(*options, exit_code=exit_code).items()
        }

    def connect_client(self):
        import httpx

        client = httpx.Client(base_url=f"http://127.0.0.1:{self.port}", timeout=120, trust_env=False)

        def request_health():
            try:
                return client.get("/health")
            except httpx.TransportError:
                return None

        wait_until(request_health)
        client.headers["Authorization"] = f"Bearer {self.token}"
        return client

    @property
    def token(self):
        return (self.state / "token").read_text().strip()

    @contextmanager
    def run_server(self):
        """Run the real server on a thread, with real workers, and yield an administrator's client."""
        from integration.server.serving import serve

        stopping = threading.Event()
        thread = threading.Thread(target=serve, args=(load_config(self.path), stopping))
        thread.start()
        try:
            client = self.connect_client()
            yield client
            client.close()
        finally:
            stopping.set()
            thread.join()

    @contextmanager
    def start_process(self, command, *options, **popen_options):
        with subprocess.Popen(
            [*SLIDEGRADE, command, "--config", self.path, *options], **popen_options
        ) as process:
            try:
                yield process
            finally:
                process.kill()


def submit_batch(client, *targets, headers=None, **fields):
    body = {"targets": [str(target) for target in targets], "model": "test", **fields}
    response = client.post("/api/batches", json=body, headers=headers)
    assert response.status_code == 202, response.text
    return response.json()


def wait_for_batch(client, batch_id):
    def get_finished_batch():
        batch = client.get(f"/api/batches/{batch_id}").json()
        return batch.get("state") == "finished" and batch

    return wait_until(get_finished_batch)
