"""The manual's examples run, its links resolve, and its references match the code."""

import ast
import dataclasses
import importlib
import importlib.util
import inspect
import re
import runpy
import shlex
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
import typer

import thinrank as tr
from tests.helpers.clusters import start_local_cluster
from tests.helpers.command import run_command
from thinrank.cli import app
from thinrank.training import fit

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FENCE = re.compile(r"^ *```(\S*)\n(.*?)^ *```$", re.S | re.M)
MODULES = "", ".operators", ".tomography", ".distances", ".training"
RECORDS = {
    "Accuracy": "ratings.metrics",
    "FitProgress": "core.progress",
    "Progress": "core.progress",
    "Score": "networks.scores",
    "SolverProgress": "core.progress",
    "TrainingRecord": "networks.scores",
}
RETURNED_TYPES = {*RECORDS, "Located", "Model", "Operator", "RatingsModel", "Result"}
QUICK_ARGUMENTS = {"channels.py": "channels.png 20 10", "pictures.py": "atoms.pdb . 1"}


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def get_file_name(page):
    return page.name


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """Change to an empty directory, and limit training to two steps."""
    train_model = fit.train_model

    def train_two_steps(operator, matrices, settings, progress):
        settings = dataclasses.replace(settings, steps=min(settings.steps, 2))
        return train_model(operator, matrices, settings, progress)

    monkeypatch.setattr(fit, "train_model", train_two_steps)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run_shell_line(line):
    """Run a `thinrank` command. For other commands, check only that the target exists."""
    match shlex.split(line, comments=True):
        case []:
            pass
        case ["thinrank", *arguments] if "--scheduler" in arguments:
            with start_local_cluster() as client:  # The example's address is only a placeholder.
                arguments[arguments.index("--scheduler") + 1] = client.scheduler.address
                run_command(shlex.join(arguments))
        case ["thinrank", *arguments]:
            run_command(shlex.join(arguments))
        case ["make", target]:
            assert f"\n{target}:" in read_page("Makefile")
        case ["pytest", path]:
            assert (ROOT / path).exists()
        case ["python", "-m", module, *_] if module.startswith("benchmarks."):
            assert importlib.util.find_spec(module)
        case ["pip", "install", ".[train]" | ".[dask]"] | ["dask", "scheduler" | "worker", *_]:
            pass  # Environment setup is not tested.
        case _:
            pytest.fail(f"Nothing checks the line {line!r}.")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```" in read_page(page)], ids=get_file_name
)
@pytest.mark.usefixtures("working_directory")
def test_examples_run(page):
    """Run the blocks in order, since a page's Python writes the input files of its commands."""
    text, names = read_page(page), {"__name__": "__main__"}
    for block in FENCE.finditer(text):
        language, code = block[1], textwrap.dedent(block[2])
        assert language in ("python", "sh", "text"), "This block would never be run."
        if language == "python":
            code = code if torch.cuda.is_available() else code.replace('"cuda"', '"cpu"')
            lines_before = "\n" * text.count("\n", 0, block.start(2))
            exec(compile(lines_before + code, page, "exec"), names)
        elif language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                run_shell_line(line)


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=get_file_name)
def test_example_scripts_write_documented_images(script, working_directory, monkeypatch):
    points = np.random.default_rng(0).uniform(0, 8, (30, 3))
    atoms = (f"{'ATOM':30}{x:8.3f}{y:8.3f}{z:8.3f}\n" for x, y, z in points)
    (working_directory / "atoms.pdb").write_text("".join(atoms))
    monkeypatch.setattr(sys, "argv", [script.name, *QUICK_ARGUMENTS[script.name].split()])
    runpy.run_path(str(script), run_name="__main__")
    image_names = {image.name for image in working_directory.glob("*.png")}
    assert image_names
    assert image_names <= {image.name for image in ROOT.glob("docs/*.png")}


def find_links(page):
    """Yield the file and the anchor of each relative link."""
    prose = re.sub("`[^`]*`", "", FENCE.sub("", read_page(page)))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        yield (page.parent / path).resolve() if path else page, anchor


def find_anchors(page):
    headings = re.findall("^#+ (.*)", FENCE.sub("", read_page(page)), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_resolve_to_files_and_headings():
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in find_links(page)
        if not target.exists() or (anchor and anchor not in find_anchors(target))
    ]
    assert not broken


def test_readme_lists_every_page():
    assert (
        not {*PAGES}
        - {target for target, _ in find_links(ROOT / "README.md")}
        - {ROOT / "README.md"}
    )


def test_changelog_has_current_version():
    assert f"\n## {tr.__version__}\n" in read_page("CHANGELOG.md")


def parse_entries(page):
    """Map each third-level heading to its text."""
    return dict(re.findall(r"^### (\w+)\n(.*?)(?=^##|\Z)", read_page(page), re.S | re.M))


def collect_public_objects():
    modules = [importlib.import_module(f"thinrank{name}") for name in MODULES]
    objects = {name: getattr(module, name) for module in modules for name in module.__all__}
    assert {*filter(inspect.ismodule, objects.values())} <= {*modules}
    for name, module in RECORDS.items():
        objects[name] = getattr(importlib.import_module(f"thinrank.{module}"), name)
    return {name: item for name, item in objects.items() if not inspect.ismodule(item)}


def format_signature(name, function):
    """Format a signature as the reference does, without `self` and annotations."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return name + str(inspect.Signature(parameters)).replace("'", '"')


def collect_members(cls):
    """Return the public names that a class adds to its bases, including instance attributes."""
    stored = {
        node.attr
        for node in ast.walk(ast.parse(inspect.getsource(cls)))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"
    }
    inherited = {*dir(cls.__base__), *getattr(cls.__base__, "__annotations__", ())}
    inherited.update(*map(dir, cls.__bases__))
    names = {*vars(cls), *inspect.get_annotations(cls), *stored} - inherited
    return {name for name in names if not name.startswith("_")} | ({"__call__"} & {*vars(cls)})


def parse_first_column(entry):
    cells = re.findall(r"^\| (`.*?) \|", entry, re.M)
    return {span for cell in cells for span in re.findall("`(.*?)`", cell)}


def is_error(item):
    return inspect.isclass(item) and issubclass(item, Exception)


def test_api_reference_lists_every_error_with_its_bases():
    rows = re.findall(r"^\| `(\w+Error)` \| (.*?) \|", read_page("docs/api.md"), re.M)
    assert dict(rows) == {
        name: ", ".join(f"`{base.__name__}`" for base in item.__bases__)
        for name, item in collect_public_objects().items()
        if is_error(item)
    }


ENTRIES = {name: item for name, item in collect_public_objects().items() if not is_error(item)}


def test_api_reference_lists_exactly_public_names():
    assert parse_entries("docs/api.md").keys() == ENTRIES.keys()


@pytest.mark.parametrize("name", ENTRIES)
def test_api_reference_matches_code(name):
    item, entry = ENTRIES[name], parse_entries("docs/api.md")[name]
    signatures = [
        " ".join(code.split()) for language, code in FENCE.findall(entry) if language == "text"
    ]
    if inspect.isfunction(item):
        assert signatures == [format_signature(name, item)]
        assert parse_first_column(entry) == {*inspect.signature(item).parameters}
    else:
        assert signatures == ([] if name in RETURNED_TYPES else [format_signature(name, item)])
        assert parse_first_column(entry) == {
            format_signature(member, value)
            if inspect.isfunction(value := getattr(item, member, None)) or inspect.ismethod(value)
            else member
            for member in collect_members(item)
        }


def collect_public_callables():
    """Yield the reference's functions, documented constructors and methods, as test parameters."""
    for name, item in ENTRIES.items():
        if name not in RETURNED_TYPES:
            yield pytest.param(item, id=name)
        for member in sorted(collect_members(item)) if inspect.isclass(item) else ():
            if inspect.isfunction(method := getattr(item, member, None)) or inspect.ismethod(
                method
            ):
                yield pytest.param(method, id=f"{name}.{member}")


def parse_numpydoc_sections(item):
    """Map each section's title to the unindented lines of its body."""
    _, *parts = re.split(r"^(\w[\w ]*)\n-{3,}$", inspect.getdoc(item) or "", flags=re.M)
    return {
        title: re.findall(r"^\S.*", body, re.M)
        for title, body in zip(parts[::2], parts[1::2], strict=True)
    }


@pytest.mark.parametrize("item", [*collect_public_callables()])
def test_public_callable_documents_parameters_and_returns(item):
    sections, signature = parse_numpydoc_sections(item), inspect.signature(item)
    documented = [
        name.strip(" *\\")
        for line in sections.get("Parameters", [])
        for name in line.partition(":")[0].split(",")
    ]
    assert sorted(documented) == sorted(signature.parameters.keys() - {"self"})
    if not inspect.isclass(item) and signature.return_annotation not in (None, "None"):
        assert sections.get("Returns"), "The docstring has no Returns section."


def test_command_reference_lists_exactly_commands_and_options():
    commands = typer.main.get_command(app).commands
    documented = {
        name: {*re.findall(r"(?<![\w-])--?[a-z][a-z-]*", " ".join(re.findall("`+([^`]*)`+", text)))}
        for name, text in parse_entries("docs/commands.md").items()
    }
    assert documented == {
        name: {
            flag
            for parameter in command.params
            for flag in (min(parameter.opts, key=len), *parameter.secondary_opts)
            if flag.startswith("-")
        }
        for name, command in commands.items()
    }
