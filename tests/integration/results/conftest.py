from tests.integration.jobs.conftest import *  # noqa: F403
