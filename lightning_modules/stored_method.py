"""A method's constructor arguments, as a checkpoint keeps them."""

import dataclasses
import inspect
import typing
from collections.abc import Iterator, Mapping
from contextlib import suppress

from pytorch_lightning.utilities.parsing import collect_init_args

from semiseg.errors import UserError
from semiseg.inference.checkpoint import StoredMethod
from semiseg.io.files import JsonObject
from semiseg.io.parsing import class_path, constructor_parameters, to_plain
from semiseg.networks import Network


def describe_construction(method: object, networks: Mapping[str, Network]) -> StoredMethod:
    """Record the arguments of the outermost constructor of `method` that is running now."""
    frame = inspect.currentframe()
    assert frame is not None
    arguments = collect_init_args(frame, [], classes=(type(method),))[-1]
    network_names = {id(network): name for name, network in networks.items()}
    stored = StoredMethod(class_path(type(method)), init_args={}, network_args={})
    for name, value in arguments.items():
        if id(value) in network_names:
            stored.network_args[name] = network_names[id(value)]
        else:
            # An argument that is no plain value must be given to `load_from_checkpoint` again.
            with suppress(UserError):
                stored.init_args[name] = to_plain(value)
    return stored


def find_class[Kind: type](stored: StoredMethod, base: Kind) -> Kind:
    """Return the stored class among `base` and its subclasses. Nothing is imported for a checkpoint."""
    name = stored.class_path.rpartition(".")[2]
    namesakes = [kind for kind in _with_subclasses(base) if kind.__name__ == name]
    if not namesakes:
        raise UserError(
            f"The checkpoint was trained by {stored.class_path}. Import that class and call its "
            "load_from_checkpoint, or use semiseg.Model, which needs no method."
        )
    exact = [kind for kind in namesakes if class_path(kind) == stored.class_path]
    return base if base in namesakes else (exact or namesakes)[-1]


def _with_subclasses[Kind: type](base: Kind) -> Iterator[Kind]:
    yield base
    for subclass in typing.cast(list[Kind], base.__subclasses__()):
        yield from _with_subclasses(subclass)


def restore_arguments(stored: StoredMethod, kind: type) -> JsonObject:
    """Return the stored arguments, with a dataclass again wherever the constructor takes one."""
    parameters = constructor_parameters(kind)
    arguments = dict(stored.init_args)
    for name in arguments.keys() & parameters.keys():
        annotation = parameters[name].annotation
        for member in (annotation, *typing.get_args(annotation)):
            if isinstance(member, type) and dataclasses.is_dataclass(member):
                if isinstance(arguments[name], dict):
                    arguments[name] = member(**arguments[name])
                break
    return arguments
