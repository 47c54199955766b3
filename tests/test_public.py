"""Pins what users' programs depend on. Run as a module to record additions."""

import inspect

import typer.main

import ps
import ps.caffe2
import ps.torch
import ps.train.data
from ps.cli import app
from ps.protocol.v1 import ps_pb2
from tests.shared import ROOT

PINNED = ROOT / "tests/public.txt"
REFERENCE = ROOT / "docs/commands.md"
MADE_FOR_USERS = ps.Client, ps.Cluster, ps.ModelServer, ps.train.data.Dataset


def signature(function):
    """Names, kinds and defaults; annotations may change."""
    whole = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in whole.parameters.values()]
    return str(whole.replace(parameters=bare, return_annotation=whole.empty))


def python_names():
    torch_modules = ps.torch, ps.torch.accelerate, ps.torch.lightning
    for module in (ps, *torch_modules, ps.caffe2, ps.schedules, ps.train.data):
        for name in sorted(module.__all__):
            full, value = f"{module.__name__}.{name}", getattr(module, name)
            if inspect.isclass(value) and issubclass(value, Exception):
                yield f"{full} < {', '.join(base.__name__ for base in value.__bases__)}"
            elif value in MADE_FOR_USERS or not callable(value):
                yield full  # never constructed by users
            else:
                yield full + signature(value)
            if value in (*MADE_FOR_USERS, ps.SavedModel) or module in torch_modules:
                for key, member in sorted(vars(value).items()):
                    if not key.startswith("_"):
                        yield f"{full}.{key}{signature(member) if callable(member) else ''}"


def commands(command=None, path="shardwell"):
    command = command or typer.main.get_command(app)
    if not hasattr(command, "commands"):
        yield path, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def spelling(option):
    if option.param_type_name == "argument":
        return (option.metavar or option.name).upper()
    return ", ".join(option.opts + option.secondary_opts)


def flags():
    for path, command in commands():
        for option in command.params:
            yield f"{path} {spelling(option)} = {option.default}"


def rpcs():
    described = ps_pb2.DESCRIPTOR
    for message in described.message_types_by_name.values():
        for field in message.fields:
            kind = field.message_type or field.enum_type
            yield f"{field.full_name} = {field.number}: {kind.name if kind else field.type}"
            if field.enum_type:
                yield from (f"{kind.full_name}.{v.name} = {v.number}" for v in kind.values)
    for service in described.services_by_name.values():
        yield from (method.full_name for method in service.methods)


def surface():
    return list(dict.fromkeys([*python_names(), *flags(), *rpcs()]))


def reference():
    lines = [
        "# Commands",
        "",
        "The same text as `shardwell COMMAND --help`. With `--json`, the last",
    ]
    lines[-1] += " line of standard output is\none JSON object."
    for path, command in commands():
        lines += ["", f"## {path}", "", inspect.cleandoc(command.help), ""]
        lines += ["| Argument | Default | |", "| --- | --- | --- |"]
        for option in command.params:
            shown = option.default not in (None, ()) and option.default is not False
            cells = [f"`{spelling(option)}`", f"`{option.default}`" * shown, option.help or ""]
            lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(lines) + "\n"


def test_the_public_surface_is_the_pinned_one():
    assert surface() == PINNED.read_text().splitlines()


def test_the_references_are_complete():
    assert REFERENCE.read_text() == reference()
    api = (ROOT / "docs/api.md").read_text()
    assert [name for name in ps.__all__ if f"`ps.{name}" not in api] == []
    methods = [name for name in vars(ps.Client) if not name.startswith("_")]
    assert [name for name in methods if f"`{name}" not in api] == []


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
    REFERENCE.write_text(reference())
