"""Runs the manual. A block headed by a file name is saved as that file; Python and `marl` lines are executed."""

import re
import shlex
from pathlib import Path

import pytest

import marl
from tests.conftest import OFF_POLICY

ROOT = Path(__file__).parent.parent
QUICK = ["writing-an-env", "discrete-actions", "runs"]
SLOW = ["configuration", "other-envs", "communication", "reports", "export", "hummingbird", "first-study", "recording"]
SLOW += ["wandb", "sweeps", "pointers", "coming-from", "performance", "partners", "conditions", "teams", "games"]
SLOW += ["algorithms", "models", "own-networks", "own-algorithms", "callbacks"]
PAGES = ["README.md", *(f"docs/{name}.md" for name in QUICK)]
PAGES += [pytest.param(f"docs/{name}.md", marks=pytest.mark.slow) for name in SLOW]
SMALL = {"frames": 1, "num_envs": 8, "eval.episodes": 8}


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_examples_run(page, cli, monkeypatch):
    train = marl.train
    monkeypatch.setattr(marl, "train", lambda *args, **config: train(*args, **config | SMALL), raising=False)
    monkeypatch.syspath_prepend(Path.cwd())
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    names, executed = {}, 0
    for language, code in blocks:
        if file := re.match(r"# (\S+\.(?:py|yaml))\n", code):
            Path(file[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(file[1]).write_text(code)
        elif language == "python":
            exec(code, names)
            executed += 1
        for line in re.findall(r"^marl (.*)", code, re.MULTILINE) if language == "sh" else ():
            words = shlex.split(line, comments=True)
            if words[0] == "train":
                words += [f"{key}={value}" for key, value in SMALL.items()]
                words += ["algo.warmup_frames=0"] * any(f"algo={name}" in words for name in OFF_POLICY)
            status, out, err = cli(
                [re.sub(r"^frames=.*", "frames=1000", w) if words[0] == "resume" else w for w in words]
            )
            assert status == 0, (line, out, err)
            executed += 1
    assert executed


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(
            r"\]\((?!https?:)([^)#]+)", re.sub(r"(?s)```.*?```|\]\(batch", "", page.read_text(encoding="utf-8"))
        ):
            assert (page.parent / target).exists(), (page, target)
