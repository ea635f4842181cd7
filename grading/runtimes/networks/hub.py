"""Settings of the Hugging Face client, for every download of weights."""

_MAX_ETAG_TIMEOUT_S = 24 * 60 * 60


def configure_hub_client() -> None:
    """Disable telemetry, and cap HF_HUB_ETAG_TIMEOUT: the HTTP client raises OverflowError above 24 days."""
    from huggingface_hub import constants

    constants.HF_HUB_DISABLE_TELEMETRY = True
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_ETAG_TIMEOUT_S)
