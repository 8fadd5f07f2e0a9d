"""Only `compat/` may look at the call stack, replace a Trainer's method or use a library's private member."""

import ast

import pytest
from transformers import Trainer

from ..launching import ROOT

SOURCES = [path for folder in ("hf_pretrain", "recipes") for path in sorted((ROOT / folder).rglob("*.py"))]
OUTSIDE = [path for path in SOURCES if path.parent.name != "compat"]
STACK = {"currentframe", "_getframe", "f_back", "f_locals", "extract_stack", "cmdline"}
TRAINER_METHODS = {name for name in dir(Trainer) if callable(getattr(Trainer, name)) and not name.startswith("__")}
# Documented by their owners, despite the underscore.
PUBLIC = {"_replace", "_asdict", "_fields", "_exit", "_init_weights", "_fingerprint"}
PUBLIC |= {f"_foreach_{name}" for name in ("lerp", "lerp_", "mul_", "sub_")}


def own_names():
    """What the package itself defines or assigns."""
    nodes = [node for path in OUTSIDE for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))]
    names = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    names |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    names |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    return names - TRAINER_METHODS | PUBLIC


OWN = own_names()


def offences(source):
    for node in ast.walk(ast.parse(source)):
        names = [node.attr] if isinstance(node, ast.Attribute) else []
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            names = [part.value for part in node.args[1:2] if isinstance(part, ast.Constant)]
        elif isinstance(node, ast.FunctionDef) and node.name in TRAINER_METHODS and "Trainer" in source:
            names = [node.name]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
        for name in names:
            if name in STACK or (name.startswith("_") and not name.startswith("__") and name not in OWN):
                yield f"line {node.lineno}: {name}"
        assigned = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if assigned and node.attr in TRAINER_METHODS and "trainer" in ast.unparse(node.value).lower():
            yield f"line {node.lineno}: {ast.unparse(node)}"


def test_the_package_keeps_to_it():
    found = {str(path.relative_to(ROOT)): list(offences(path.read_text(encoding="utf-8"))) for path in OUTSIDE}
    assert {path: lines for path, lines in found.items() if lines} == {}


@pytest.mark.parametrize(
    "source", ["inspect.currentframe()", "trainer.log = f", "getattr(model, '_orig_mod')", "trainer._save_checkpoint()"]
)
def test_the_check_finds_each_kind(source):
    assert list(offences(source))
