import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

GUIDE = Path(__file__).parents[1] / "docs" / "guide.md"


@pytest.mark.actors
def test_the_guides_commands_lead_from_a_file_to_a_trained_model(tmp_path):
    steps, _ = GUIDE.read_text().split("## From Python")
    script = "".join(re.findall(r"```sh\n(.*?)```", steps, re.DOTALL))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert '{"prompt": "What is the capital of Peru?", "target": "Lima"}' in done.stdout
    assert "Rome" in done.stdout.splitlines()[-1] and (tmp_path / "runs/capitals/report.html").is_file()
