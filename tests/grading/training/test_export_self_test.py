import pytest

from integration.doctor import diagnose

torch = pytest.importorskip("torch")


def get_train_finding():
    return next(finding for finding in diagnose() if finding.subject == "train self-test")


def test_doctor_exports_a_network():
    assert get_train_finding().level == "ok"


def test_doctor_reports_a_torch_that_cannot_export(monkeypatch):
    monkeypatch.delattr(torch.onnx, "export")
    finding = get_train_finding()
    assert finding.level == "problem" and "export" in finding.detail
