"""The scripts' messages and exit statuses, with a fake script client and canned server responses."""

import importlib
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

pytest.importorskip("omero")

pytestmark = pytest.mark.omero

BATCH_SCRIPTS = ("Grade_Slides", "Remove_Predictions")
MODELS = [{"name": "test", "description": "A test model."}]


def build_batch(**counts):
    waiting_count = counts.get("queued", 0)
    state = "open" if waiting_count else "finished"
    fields = {"id": 1, "summary": "SUMMARY.", "url": "URL", "outlives_login": True}
    return fields | {"counts": counts, "waiting": waiting_count, "state": state}


@pytest.fixture
def run_script(monkeypatch):
    def run(name, responses, **inputs):
        """Run the script `name`. A path that `responses` lacks is an outage."""
        script, client = importlib.import_module(f"omero_scripts.{name}"), Mock()
        client.getInputs.return_value = {"Data_Type": "Image", "IDs": [7]} | inputs
        outcome = SimpleNamespace(exit_status=0, bodies={})

        def call_api(_, path, body=None, timeout_s=0):
            outcome.bodies[path] = body
            if path not in responses:
                raise script.ScriptError("The server does not answer")
            return responses[path]

        create_client = Mock(return_value=client)
        monkeypatch.setattr("omero.scripts.client", create_client)
        monkeypatch.setattr("omero.client", Mock())
        monkeypatch.setattr(script, "call_api", call_api)
        clock = Mock(monotonic=Mock(side_effect=range(0, 10_000, 10)))
        monkeypatch.setattr(script, "time", clock, raising=False)
        try:
            script.main()
        except SystemExit as error:
            outcome.exit_status = error.code
        outcome.message = dict(call.args for call in client.setOutput.call_args_list)["Message"].val
        parameters = create_client.call_args.args[2:]
        outcome.required_names = {parameter.name() for parameter in parameters if not parameter.optional}
        return outcome

    return run


@pytest.mark.parametrize("name", [*BATCH_SCRIPTS, "Grading_Status"])
def test_an_outage_and_an_empty_selection_are_reported_as_failures(run_script, name):
    outage = run_script(name, {})
    assert outage.required_names == {"Data_Type"}
    assert outage.exit_status == 1 and "does not answer" in outage.message
    empty = run_script(name, {"/api/models": MODELS}, IDs=[])
    assert empty.exit_status == 1 and "Nothing is selected" in empty.message


@pytest.mark.parametrize("name", BATCH_SCRIPTS)
@pytest.mark.parametrize(
    ("polled_batch", "expected_status", "expected_text"),
    [
        (None, 1, "does not answer. The jobs resume when it is back. The last known state: SUMMARY."),
        (build_batch(queued=2), 0, "The work goes on"),
        (build_batch(failed=1, refused=1), 1, "ed. SUMMARY."),
        (build_batch(failed=1, skipped=1), 0, "SUMMARY."),
    ],
)
def test_the_message_follows_the_last_poll(run_script, name, polled_batch, expected_status, expected_text):
    responses = {"/api/models": MODELS, "/api/batches": build_batch(queued=2)}
    outcome = run_script(name, responses | ({"/api/batches/1": polled_batch} if polled_batch else {}))
    assert outcome.exit_status == expected_status and expected_text in outcome.message


def test_the_pixel_size_is_submitted(run_script):
    outcome = run_script(
        "Grade_Slides", {"/api/batches": build_batch(graded=1)}, Model="test", Pixel_Size=0.25
    )
    assert (outcome.message, outcome.bodies["/api/batches"]["mpp"]) == ("SUMMARY.", 0.25)
