"""Each command with only the packages that the docs say it needs."""

import ast
import json
import subprocess
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from slurmtune_cli import main
from support.objects import profile_manifest, run_manifest
from support.tiny import pair_rows, text_rows, write_jsonl

pytestmark = pytest.mark.slow
COMMANDS = {module.__name__.rpartition(".")[2]: module for module in main._WITH_THE_TRAINER + main._WITHOUT_THE_TRAINER}
NEED_THE_EXTRA = {"plan", "run", "convert", "score", "chat", "compare"}


def install(folder, extra=""):
    """A new environment with links to the packages that pip would install. Returns its Python."""
    venv.create(folder, symlinks=True)
    packages, wanted = next(folder.glob("lib/*/site-packages")), [("slurmtune", extra)]
    for name, chosen in wanted:
        found = distribution(name)
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (packages / top).is_symlink():
                (packages / top).symlink_to(found.locate_file(top))
        for needed in map(Requirement, found.requires or []):
            if not needed.marker or needed.marker.evaluate({"extra": chosen}):
                wanted += {(needed.name, one) for one in needed.extras or [""]} - set(wanted)
    return folder / "bin/python"


def run_all(python, commands):
    """Their exit statuses and messages. One process runs them, with no kubectl to reach a cluster."""
    script = """
import contextlib, io, json, sys
from slurmtune_cli.main import main
ends = []
for sys.argv[1:] in json.loads(sys.argv[1]):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        ends.append([main(), said.getvalue()])
print("\\n" + json.dumps(ends))
"""
    home = python.parents[1]
    environment = {"PATH": str(python.parent), "HOME": str(home), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    arguments = [python, "-c", script, json.dumps(commands, default=str)]
    done = subprocess.run(arguments, env=environment, cwd=home, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def smallest(tmp_path_factory):
    python = install(tmp_path_factory.mktemp("smallest"))
    assert subprocess.run([python, "-c", "import huggingface_hub"], capture_output=True).returncode
    return python


def test_with_no_extra_a_command_works_or_names_what_it_needs(tmp_path, smallest):
    run = run_manifest(model={"source": "org/model"}, datasets=[{"source": "org/rows"}, {"source": "rows.jsonl"}])
    write_jsonl(tmp_path / "rows.jsonl", text_rows(1))
    (file := tmp_path / "run.yaml").write_text(f"{json.dumps(run)}\n---\n{json.dumps(profile_manifest())}")
    arguments = {"score": [file, "--url=http://127.0.0.1/v1", "--model=m"], "gc": [], "doctor": []}
    arguments |= {"list": [], "init": [], "fetch": [], "compare": ["first", "second"]}
    arguments |= {name: [file] for name in ("render", "push", "submit", "plan", "run", "convert")}
    ends = run_all(smallest, [[name, *arguments.get(name, ["first"])] for name in COMMANDS])
    for name, (code, said) in zip(COMMANDS, ends, strict=True):
        if name == "render":
            assert (code, said) == (0, "")
        elif name in ("init", "fetch"):
            assert code and ("no sbatch" if name == "init" else "slurmtune init") in said, (name, said)
        elif name in NEED_THE_EXTRA:
            assert code == 2 and "pip install '.[trainer]'" in said, name
        else:
            assert "kubectl" in said or name == "doctor", (name, said)


def test_with_no_extra_all_that_the_cluster_commands_may_import_is_there(smallest):
    """Also inside functions that only a cluster's answers lead to."""
    trees = [ast.parse(path.read_text()) for path in Path(main.__file__).with_name("cluster").glob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    script = "\n".join(sorted({ast.unparse(node) for node in nodes if "__future__" not in ast.unparse(node)}))
    done = subprocess.run([smallest, "-c", f"import slurmtune\n{script}"], capture_output=True, text=True)
    assert nodes and done.returncode == 0, done.stderr


@pytest.mark.extended
def test_the_trainer_extra_is_enough_for_the_other_commands(tmp_path, model):
    python, rows = install(tmp_path / "env", "trainer"), write_jsonl(tmp_path / "rows.jsonl", pair_rows(10))
    assert subprocess.run([python, "-c", "import kopf"], capture_output=True).returncode
    quick = {"training": {"maxSteps": 1, "batchSize": 1}, "evaluation": {"prompts": 1, "maxNewTokens": 1}}
    run = run_manifest(model={"source": str(model)}, datasets=[{"source": str(rows)}], **quick)
    (file := tmp_path / "run.yaml").write_text(json.dumps(run))
    texts = write_jsonl(tmp_path / "texts.jsonl", text_rows(1))
    score = ["score", texts, "--url=http://127.0.0.1/v1", "--model=m"]  # it ends before its first request
    *others, scored = run_all(python, [["convert", rows], ["plan", file], ["run", file], score])
    assert [code for code, _ in others] == [0, 0, 0], others
    assert "no row with a prompt" in scored[1]
