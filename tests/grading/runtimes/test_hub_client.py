import pytest

from grading.errors import FailedError

constants = pytest.importorskip("huggingface_hub.constants")
timm = pytest.importorskip("timm")


def test_backbone_download_has_no_telemetry_and_a_timeout_that_epoll_accepts(monkeypatch):
    from grading.runtimes.networks.backbone import Backbone, BackboneSpec

    def check_settings(*_, **__):
        assert constants.HF_HUB_DISABLE_TELEMETRY is True
        assert constants.HF_HUB_ETAG_TIMEOUT * 1000 < 2**31
        raise OSError("download reached")

    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    monkeypatch.setattr(timm, "create_model", check_settings)
    with pytest.raises(FailedError, match="download reached"):
        Backbone(BackboneSpec(name="resnet18", input_px=32))
