"""The real OMERO.web views and omero.processor, in a subprocess.

Both permanently modify the process's environment and logging. Requests and responses are JSON lines.
"""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

from tests.integration.server.support import wait_until


class OmeroWebClient:
    def __init__(self, process):
        self._process = process

    def request(self, path, data=None):
        print(json.dumps([path, data]), file=self._process.stdin, flush=True)
        status, text = json.loads(self._process.stdout.readline())
        assert status == 200, text
        return text

    def log_in(self, name, password):
        self.request(
            "/webclient/login/", {"server": 1, "username": name, "password": password, "noredirect": 1}
        )

    def get_menu(self):
        def list_scripts(nodes):
            for node in nodes:
                yield from list_scripts(node["ul"]) if "ul" in node else [(node["name"], node["id"])]

        # Format the names as the web client's JavaScript does.
        scripts = list_scripts(json.loads(self.request("/webclient/list_scripts/")))
        return {name.removesuffix(".py").replace("_", " "): script for name, script in scripts}

    def get_form(self, script, selection):
        return self.request(f"/webclient/script_ui/{self.get_menu()[script]}/?{selection}")

    def start_script(self, script, kind, *ids, **fields):
        data = {"Data_Type": kind, "IDs": ",".join(map(str, ids)), **fields}
        response = json.loads(self.request(f"/webclient/script_run/{self.get_menu()[script]}/", data))
        assert "jobId" in response, response
        return response["jobId"]

    def wait_for_activity(self, job):
        """Wait for `job` to end, and return its entry in the Activities window."""

        def get_finished_activity():
            activity = json.loads(self.request("/webclient/activities_json/"))[job]
            return activity["status"] != "in progress" and activity

        return wait_until(get_finished_activity)

    def run_script(self, *arguments, **fields):
        return self.wait_for_activity(self.start_script(*arguments, **fields))


@contextmanager
def launch_omero_web(omero_server, home):
    path = os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"]))
    environment = os.environ | {"OMERODIR": str(home), "PATH": path, "OMERO_TMPDIR": str(home)}
    command = [sys.executable, "-m", __spec__.name, omero_server.host, str(omero_server.port)]
    for directory in ("lib/server", "etc/grid"):
        (home / directory).mkdir(parents=True)
    with subprocess.Popen(command, env=environment, stdin=-1, stdout=-1, text=True) as process:
        try:
            print(omero_server.root_password, file=process.stdin, flush=True)
            assert process.stdout.readline() == "ready\n"
            yield OmeroWebClient(process)
        finally:
            process.stdin.close()
            process.wait()


def _main(host, port):
    responses = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    import omero
    import omero.processor
    from omero.config import ConfigXml
    from omero_ext.path import path

    home = path(os.environ["OMERODIR"])
    config = ConfigXml(str(home / "etc/grid/config.xml"))
    for key, value in {
        "server_list": json.dumps([[host, port, "test"]]),
        "upgrades.url": "",  # disables the upgrade check, which contacts an external host
        "check_version": "false",
        "secure": "true",
        "debug": "true",
        "application_server": "development",
    }.items():
        config[f"omero.web.{key}"] = value
    config.close()
    (home / "ice.config").write_text(f"omero.host={host}\nomero.port={port}\n")
    root = omero.client(host, port)
    root.createSession("root", input())
    stop = threading.Event()
    processor = omero.processor.usermode_processor(
        root, cfg=str(home / "ice.config"), omero_home=home, stop_event=stop
    )
    # Without a session of its own, a user-mode processor kills its scripts at its check every minute.
    processor.ctx.session = root.sf
    try:
        os.environ["DJANGO_SETTINGS_MODULE"] = "omeroweb.settings"
        import django
        from django.test import Client

        django.setup()
        browser = Client(HTTP_HOST="localhost")
        print("ready", file=responses)
        for line in sys.stdin:
            url, data = json.loads(line)
            if url == "/webclient/login/":
                browser.cookies.clear()
            response = browser.post(url, data) if data else browser.get(url)
            print(json.dumps([response.status_code, response.getvalue().decode()]), file=responses)
    finally:
        processor.ctx.session = None
        stop.set()
        processor.cleanup()
        root.closeSession()


if __name__ == "__main__":
    _main(sys.argv[1], int(sys.argv[2]))
