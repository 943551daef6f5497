"""The architecture: which module may import which."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Lowest first. A module imports only its own package and those of lower layers.
LAYERS = [
    ["redrock_hooks"],
    ["lae_plugin.constants", "lae_plugin.templates"],
    ["lae_plugin.common", "lae_plugin.detect"],
    ["lae_plugin.settings"],
    ["lae_plugin.sidecar"],
    ["lae_plugin.spectral_model", "lae_plugin.run_outputs"],
    ["lae_plugin.pipeline"],
    ["lae_plugin.plugin"],
    ["lae_plugin.api"],
    ["lae_plugin.training", "lae_plugin.zcatalog", "lae_plugin.science", "lae_plugin.forest"],
    ["lae_plugin.report"],
    ["lae_plugin.demo"],
    ["lae_plugin.cli"],
    ["lae_plugin"],
]
LAYER_INDICES = {package: index for index, packages in enumerate(LAYERS) for package in packages}
FORBIDDEN_IMPORTS = {
    "redrock_hooks.io": ["redrock_hooks.manager", "redrock_hooks.driver", "redrock_hooks.cli"],
    "lae_plugin.common": ["torch"],
    "lae_plugin.forest": ["torch", "lae_plugin.detect", "lae_plugin.sidecar", "lae_plugin.pipeline"],
}
MODULE_PATHS = {
    ".".join(path.relative_to(base).with_suffix("").parts).removesuffix(".__init__"): path
    for base, package in [(ROOT / "hooks", "redrock_hooks"), (ROOT, "lae_plugin")]
    for path in (base / package).rglob("*.py")
}


def is_within(name, packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def get_package(module):
    return ".".join(module.split(".")[:2]) if module.startswith("lae_plugin") else module.split(".")[0]


def list_imports(nodes):
    """The modules that the AST `nodes` import."""
    names = set()
    for node in nodes:
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would escape these tests"
            submodules = [f"{node.module}.{alias.name}" for alias in node.names]
            names |= {name if name in MODULE_PATHS else node.module for name in submodules}
    return names


@pytest.fixture(scope="module")
def syntax_trees():
    return {module: ast.parse(path.read_text()) for module, path in MODULE_PATHS.items()}


@pytest.fixture(scope="module")
def imports(syntax_trees):
    return {module: list_imports(ast.walk(tree)) for module, tree in syntax_trees.items()}


def test_every_module_imports_only_lower_layers(imports):
    assert {get_package(module) for module in imports} <= LAYER_INDICES.keys()
    violations = [
        (module, name)
        for module, names in imports.items()
        for name in names & MODULE_PATHS.keys()
        if get_package(name) != get_package(module)
        and LAYER_INDICES[get_package(name)] >= LAYER_INDICES[get_package(module)]
    ]
    assert not violations


def test_imports_have_no_cycle(syntax_trees):
    graph = {module: list_imports(tree.body) & MODULE_PATHS.keys() for module, tree in syntax_trees.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULE_PATHS)


@pytest.mark.parametrize("package", FORBIDDEN_IMPORTS)
def test_forbidden_imports_are_absent(package, imports):
    names = {name for module in imports if is_within(module, [package]) for name in imports[module]}
    assert names
    assert not {name for name in names if is_within(name, FORBIDDEN_IMPORTS[package])}


def test_the_detector_needs_only_arrays(imports):
    allowed = [*sys.stdlib_module_names, "numpy", "torch", "safetensors"]
    allowed += ["redrock_hooks.errors", "lae_plugin.constants", "lae_plugin.detect"]
    names = {name for module in imports if is_within(module, ["lae_plugin.detect"]) for name in imports[module]}
    assert not {name for name in names if not is_within(name, allowed)}


def test_the_main_job_loads_no_extra_and_no_later_stage():
    script = "import sys, lae_plugin.plugin, lae_plugin.pipeline.stage, lae_plugin.api; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    later_stages = [package for layer in LAYERS[LAYER_INDICES["lae_plugin.api"] + 1 : -1] for package in layer]
    assert "torch" in loaded
    assert not [name for name in loaded if is_within(name, [*later_stages, "mpi4py", "optuna", "sklearn", "jinja2"])]
    assert "matplotlib" not in loaded
