"""Static checks of the scripts in slurm/. Each is self-contained, so their common lines must not diverge."""

import re
from pathlib import Path

import pytest

SCRIPTS = {path.name: path.read_text() for path in (Path(__file__).parents[2] / "slurm").glob("*.sh")}


@pytest.mark.parametrize("name", sorted(SCRIPTS))
def test_script_requests_memory_and_has_common_preamble(name):
    assert re.search(r"^#SBATCH --mem", SCRIPTS[name], re.MULTILINE)
    last_line = "trap : TERM USR1" if "#SBATCH --requeue" in SCRIPTS[name] else r"\.venv/bin"
    preamble = re.search(f"set -euo pipefail.*?{last_line}\n", SCRIPTS["imagenet_dcnn.sh"], re.DOTALL)[0]
    assert preamble in SCRIPTS[name]
