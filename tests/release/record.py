"""Describes wdcp's public interface, and finds the changes that would break its users.

A description maps each item, such as "wdcp.load > step", to a line of facts about it. To record
a release, check it out and run this where the frameworks are installed:

    python -m tests.release.record CHECKOUT > tests/release/VERSION.json
"""

import dataclasses
import enum
import inspect
import json
import sys
import tomllib
from importlib import import_module
from pathlib import Path

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from typer.main import get_command

FRAMEWORKS = ("accelerate", "keras", "lightning", "transformers")
PROTOCOLS = ("__enter__", "__exit__", "__iter__", "__next__", "__len__")


def breaks(old, new):
    """List what `new` removes from `old`, changes in it, or newly requires of its callers."""
    found = [f"{item} is gone" for item in old if item not in new]
    for item, facts in new.items():
        if item in old and facts != old[item]:
            found.append(f"{item} was [{old[item]}] and is now [{facts}]")
        if item not in old and item.rpartition(" > ")[0] in old and facts.endswith("required"):
            found.append(f"{item} is new and required")
    return found


def describe_module(module):
    for name in module.__all__:
        value = getattr(module, name)
        describe = describe_class if inspect.isclass(value) else describe_function
        yield from describe(f"{module.__name__}.{name}", value)


def describe_class(path, cls):
    yield path, "class"
    hooks = set()
    for base in cls.__mro__[1:]:
        package = base.__module__.partition(".")[0]
        if package in FRAMEWORKS:
            hooks |= set(dir(base))  # Only the framework calls these, so we may stop using any.
        if package in FRAMEWORKS or issubclass(base, BaseException):
            yield f"{path} > base {package}.{base.__name__}", "base class"
    if inspect.isfunction(cls.__init__):
        yield from describe_parameters(path, cls)
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        yield f"{path}.{field.name}", "attribute"
    for name, member in inspect.getmembers(cls):
        if name in PROTOCOLS:
            yield f"{path}.{name}", "function"  # Python itself passes the arguments.
        elif name.startswith("_") or name in hooks:
            continue
        elif inspect.isfunction(member) or inspect.ismethod(member):
            yield from describe_function(f"{path}.{name}", member)
        elif isinstance(member, property):
            yield f"{path}.{name}", "attribute"


def describe_function(path, function):
    yield path, "function"
    yield from describe_parameters(path, function)


def describe_parameters(path, function):
    for position, one in enumerate(inspect.signature(function).parameters.values()):
        facts = [one.kind.description]
        if one.kind not in (one.KEYWORD_ONLY, one.VAR_KEYWORD):
            facts.append(f"position {position}")
        if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            facts.append("required" if one.default is one.empty else f"default {one.default!r}")
        yield f"{path} > {one.name}", ", ".join(facts)


def describe_command(path, command):
    yield path, "command"
    arguments = [one for one in command.params if one.param_type_name == "argument"]
    for one in command.params:
        if one in arguments:
            names, facts = [f"argument {arguments.index(one)}"], ["value"]
        else:
            names, facts = one.opts + one.secondary_opts, ["flag" if one.is_flag else "value"]
        if one.multiple or one.nargs != 1:
            facts.append("repeated")
        facts.append("required" if one.required else f"default {plain(one.default)!r}")
        for name in names:
            yield f"{path} > {name}", ", ".join(facts)
            for choice in one.type_descriptor.choices or ():
                yield f"{path} > {name} > {plain(choice)}", "choice"
            if one.envvar:
                yield f"{path} > {name} > {one.envvar}", "environment variable"
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from describe_command(f"{path} {name}", subcommand)


def plain(value):
    return value.value if isinstance(value, enum.Enum) else value


def describe_proto(file):
    for service in file.service:
        for rpc in service.method:
            request = "stream " * rpc.client_streaming + rpc.input_type
            reply = "stream " * rpc.server_streaming + rpc.output_type
            yield f"rpc {file.package}.{service.name}/{rpc.name}", f"{request} returns {reply}"
    for message in file.message_type:
        yield from describe_message(f"message {file.package}.{message.name}", message)


def describe_message(path, message):
    yield path, "message"
    for field in message.field:
        kind = field.type_name or FieldDescriptorProto.Type.Name(field.type)
        facts = [f"number {field.number}", kind]
        if field.label == field.LABEL_REPEATED:
            facts.append("repeated")
        if field.HasField("oneof_index"):
            facts.append(f"oneof {message.oneof_decl[field.oneof_index].name}")
        yield f"{path} > {field.name}", ", ".join(facts)
    for nested in message.nested_type:
        yield from describe_message(f"{path}.{nested.name}", nested)


def checkout():
    return Path(import_module("wdcp").__file__).parents[1]


def import_file(name):
    """Import a private module of wdcp by its file name, since its folder differs by release."""
    (path,) = checkout().glob(f"wdcp/**/{name}.py")
    return import_module(".".join(path.relative_to(checkout()).with_suffix("").parts))


def proto_file():
    return FileDescriptorProto.FromString(import_file("checkpoints_pb2").DESCRIPTOR.serialized_pb)


def library():
    return describe_module(import_module("wdcp"))


def integrations():
    for name in FRAMEWORKS:
        yield from describe_module(import_module(f"wdcp.integrations.{name}"))


def programs():
    project = tomllib.loads((checkout() / "pyproject.toml").read_text())["project"]
    return {
        program: get_command(import_module(entry_point.partition(":")[0]).app)
        for program, entry_point in project["scripts"].items()
    }


def commands():
    for program, command in programs().items():
        yield from describe_command(program, command)


def parse_choice(item):
    """Give a recorded choice to its option, which raises unless it still takes that word."""
    words, flag, choice = item.split(" > ")
    program, *subcommands = words.split()
    command = programs()[program]
    for name in subcommands:
        command = command.commands[name]
    (option,) = (one for one in command.params if flag in one.opts)
    return plain(option.process_value(command.context_class(command), choice))


def protocol():
    yield from describe_proto(proto_file())
    for error, code in import_file("wire").STATUS_CODES.items():
        yield f"error {error.__name__}", code.name


SECTIONS = {one.__name__: one for one in (library, integrations, commands, protocol)}

if __name__ == "__main__":
    release = Path(sys.argv[1]).resolve()
    sys.path[:0] = [str(release), str(release / "server")]
    if checkout() != release:
        sys.exit(f"{release} is not a checkout of wdcp.")
    print(json.dumps({name: dict(section()) for name, section in SECTIONS.items()}, indent=2))
