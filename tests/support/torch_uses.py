"""Finds what a source file uses of torch, and checks each use against the installed build.

It follows imports, assignments and annotations, so that it also sees a method of a process group
or a field of its options. Calls are checked for their keywords and their number of arguments.
"""

import ast
import inspect
import pkgutil
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

# Instances of these classes are followed. The CPU build runs the rest for real.
_FOLLOWED = re.compile("cuda|c10d", re.IGNORECASE)
_PYBIND_SIGNATURE = re.compile(r"^(?:\d+\. )?\w*\((.*)\) -> (\S+)", re.MULTILINE)
_BRACKETS = re.compile(r"\[[^\[\]]*\]|\([^()]*\)|<[^<>]*>")
_PYTHON_ONLY_KEYWORDS = {"input", "out", "requires_grad"}  # that an operator's schema lacks


@dataclass(frozen=True)
class Instance:
    of: type


@dataclass(frozen=True)
class Method:
    function: Any


class TorchUses(ast.NodeVisitor):
    """Visiting an expression gives the part of torch that it stands for, or None."""

    def __init__(self, source: str, stand_ins: dict[str, type] | None = None) -> None:
        """`stand_ins` gives the class of torch that each of our protocols describes."""
        self.checked: set[str] = set()  # such as "NCCLConfig.max_ctas"
        self.faults: list[str] = []
        self._stand_ins = stand_ins or {}
        self._names: dict[str, Any] = {}
        self.visit(ast.parse(source))

    def visit_Import(self, node):
        for alias in node.names:
            if alias.name.partition(".")[0] == "torch":
                module = self._import(node, alias.name)
                self._names[alias.asname or "torch"] = module if alias.asname else torch

    def visit_ImportFrom(self, node):
        for alias in node.names if node.module.partition(".")[0] == "torch" else ():
            found = self._import(node, f"{node.module}.{alias.name}")
            self._names[alias.asname or alias.name] = found

    def visit_ClassDef(self, node):
        outer = dict(self._names)
        for member in node.body:
            if isinstance(member, ast.AnnAssign):
                self._names[f"self.{member.target.id}"] = self._annotated(member.annotation)
            elif isinstance(member, ast.FunctionDef) and node.name in self._stand_ins:
                self._member(member, Instance(self._stand_ins[node.name]), member.name)
        self.generic_visit(node)
        self._names = outer

    def visit_FunctionDef(self, node):
        outer = dict(self._names)
        for argument in (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs):
            self._names[argument.arg] = self._annotated(argument.annotation)
        for child in (*node.decorator_list, *node.body):
            self.visit(child)
        self._names = outer | {k: v for k, v in self._names.items() if k.startswith("self.")}

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Assign(self, node):
        value = self.visit(node.value)
        for target in node.targets:
            self.visit(target)
            if value is not None or isinstance(target, ast.Name):
                self._names[ast.unparse(target)] = value

    def visit_AnnAssign(self, node):
        value = node.value and self.visit(node.value)
        self._names[ast.unparse(node.target)] = self._annotated(node.annotation) or value

    def visit_Name(self, node):
        return self._names.get(node.id)

    def visit_IfExp(self, node):
        _, chosen, other = map(self.visit, (node.test, node.body, node.orelse))
        return chosen if chosen is not None else other

    def visit_Attribute(self, node):
        if (owner := self.visit(node.value)) is None:
            return self._names.get(ast.unparse(node))
        return self._member(node, owner, node.attr)

    def visit_Call(self, node):
        called = self.visit(node.func)
        for argument in (*node.args, *node.keywords):
            self.visit(argument)
        function = called.function if isinstance(called, Method) else called
        if not callable(function):
            return None
        keywords = {keyword.arg for keyword in node.keywords}
        if None not in keywords and not any(isinstance(a, ast.Starred) for a in node.args):
            count = len(node.args) + isinstance(called, Method)
            if not _accepts(function, count, keywords):
                self._fault(node, f"{ast.unparse(node.func)} does not take these arguments")
        return _instance(function) if isinstance(function, type) else _result(function)

    def _import(self, node, name):
        self.checked.add(name)
        try:
            return pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            return self._fault(node, f"there is no {name}")

    def _annotated(self, annotation):
        if isinstance(annotation, ast.BinOp):  # a union
            return self._annotated(annotation.left)
        if isinstance(annotation, ast.Name) and annotation.id in self._stand_ins:
            return Instance(self._stand_ins[annotation.id])
        return annotation and _instance(self.visit(annotation))

    def _member(self, node, owner, name):
        holder = owner.of if isinstance(owner, Instance) else owner
        if not (inspect.ismodule(holder) or isinstance(holder, type)):
            return None
        self.checked.add(label := f"{holder.__name__}.{name}")
        if not hasattr(holder, name):
            return self._fault(node, f"there is no {label}")
        member = getattr(holder, name)
        if isinstance(member, property):
            if isinstance(node.ctx, ast.Store) and member.fset is None:
                self._fault(node, f"{label} cannot be set")
            return _result(member.fget)
        static = isinstance(inspect.getattr_static(holder, name, None), staticmethod | classmethod)
        return Method(member) if isinstance(owner, Instance) and not static else member

    def _fault(self, node, text):
        self.faults.append(f"line {node.lineno}: {text}")


def _instance(kind: Any) -> Instance | None:
    followed = isinstance(kind, type) and _FOLLOWED.search(f"{kind.__module__}.{kind.__name__}")
    return Instance(kind) if followed else None


def _overloads(function: Any) -> list[tuple[str, str]]:
    """The parameters and the result of each form of a pybind11 function, from its docstring."""
    is_pybind = "pybind11" in repr(getattr(function, "__self__", None)) or (
        type(function).__name__ == "instancemethod"
    )
    return _PYBIND_SIGNATURE.findall(function.__doc__ or "") if is_pybind else []


def _result(function: Any) -> Instance | None:
    with suppress(ImportError, AttributeError, NameError, TypeError, ValueError):
        for _, result in _overloads(function):
            name = result.replace("c10d::", "torch._C._distributed_c10d.")
            return _instance(pkgutil.resolve_name(name))
        return _instance(inspect.signature(function, eval_str=True).return_annotation)
    return None


def _accepts(function: Any, count: int, keywords: set[str]) -> bool:
    """True also where the function does not say what it takes."""
    if isinstance(function, type) and _overloads(function.__init__):
        function, count = function.__init__, count + 1
    if overloads := _overloads(function):
        return any(_binds(_parse(parameters), count, keywords) for parameters, _ in overloads)
    with suppress(TypeError, ValueError):
        return _binds(inspect.signature(function), count, keywords)
    name = getattr(function, "__name__", "")
    if function is getattr(torch._C._VariableFunctions, name, None) and (
        schemas := torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    ):
        known = {argument.name for schema in schemas for argument in schema.arguments}
        return keywords <= known | _PYTHON_ONLY_KEYWORDS
    return True


def _parse(parameters: str) -> inspect.Signature:
    while _BRACKETS.search(parameters):
        parameters = _BRACKETS.sub("", parameters)
    names = [part.partition(":")[0] + "=0" * (" = " in part) for part in parameters.split(",")]
    return inspect.signature(eval(f"lambda {','.join(names)}: None"))


def _binds(signature: inspect.Signature, count: int, keywords: set[str]) -> bool:
    try:
        signature.bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True
