import sys

import pytest

import marl


def test_windows_is_pointed_to_wsl(cli, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert "WSL" in cli("train")[2]
    with pytest.raises(marl.UserError, match="WSL"):
        marl.__getattr__("train")
