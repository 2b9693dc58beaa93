"""Runs the manual's Python examples and the README's commands, and checks its links and recipe keys."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from dcnn.cli.main import main
from dcnn.recipe.loading import load_recipe
from dcnn.recipe.schema import get_key_types
from dcnn.training import fit
from tests.support.images import write_class_directories

ROOT = Path(__file__).parents[1]
PAGE_PATHS = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def read_code_blocks(page_path, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page_path.read_text(), re.MULTILINE | re.DOTALL)


def list_anchors(page_path):
    """Return the anchors that GitHub derives from the headings."""
    prose = re.sub(r"^```.*?^```", "", page_path.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("template")
    write_class_directories(directory / "photos", classes=3, train=12, val=2)
    fit("quickstart", directory / "runs/quickstart-seed0", overrides={"trainer.max_steps": 10})
    return directory


@pytest.fixture
def working_directory(template_directory, tmp_path, monkeypatch):
    """Provide what the pages assume: a finished quickstart run, and images in photos/."""
    monkeypatch.chdir(shutil.copytree(template_directory, tmp_path / "work"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
@pytest.mark.usefixtures("working_directory")
@pytest.mark.parametrize(
    "page", [page for page in PAGE_PATHS if read_code_blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples_run(page):
    exec(compile("\n".join(read_code_blocks(page, "python")), page.name, "exec"), {"__name__": "example"})


@pytest.mark.slow
@pytest.mark.usefixtures("working_directory")
def test_readme_commands_run():
    """The Slurm tests run the sbatch lines."""
    lines = [line for block in read_code_blocks(ROOT / "README.md", "bash") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("dcnn ")]
    assert len(commands) >= 5
    for command in commands:
        assert main(command) == 0, command


@pytest.mark.slow
def test_quickstart_reaches_96_percent(tmp_path):
    assert fit("quickstart", tmp_path).metrics["val_top1_averaged"] >= 96


def test_example_recipe_loads(tmp_path):
    (tmp_path / "mine.yaml").write_text(read_code_blocks(ROOT / "docs/recipes.md", "yaml")[0])
    assert load_recipe(tmp_path / "mine.yaml").model.args == {"aux_logits": True, "width": 0.5}


def test_every_recipe_key_is_documented():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert [key for key in get_key_types() if not re.search(rf"`(--)?{re.escape(key)}\b", manual)] == []


@pytest.mark.parametrize("page", PAGE_PATHS, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target_path = page.parent / path if path else page
        assert target_path.exists(), path
        assert not anchor or anchor in list_anchors(target_path), f"{path}#{anchor}"
