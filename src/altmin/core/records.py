"""The tags and keys under which dataclasses and named tuples are stored in files.

A stored name is a string literal beside its definition, so renaming or moving a class or a field
does not change any file::

    @register_record("ridge")
    @dataclass
    class Ridge:
        edge: Annotated[float, Key("noise_edge")]

Changing a tag or a key changes the file format.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

_TAG_BY_TYPE: dict[type, str] = {}
_TYPE_BY_TAG: dict[str, type] = {}


@dataclass(frozen=True)
class Key:
    """`Annotated` metadata: the name of a field in a file."""

    name: str | None
    is_optional: bool = False
    """Whether a file omits the field when it is None. Such a field can be added to a format."""


# The field is omitted from files, and is None in a loaded record.
NOT_STORED = Key(None)


def register_record[RecordType: type](tag: str) -> Callable[[RecordType], RecordType]:
    """Return a class decorator that lets checkpoints store instances under `tag`."""

    def register(record_type: RecordType) -> RecordType:
        if tag in _TYPE_BY_TAG:
            raise ValueError(f"The tag {tag!r} is already registered for {_TYPE_BY_TAG[tag]}.")
        _TYPE_BY_TAG[tag] = record_type
        _TAG_BY_TYPE[record_type] = tag
        return record_type

    return register


def get_tag(record_type: type) -> str | None:
    """Return the tag of `record_type`, or None if it is not registered."""
    return _TAG_BY_TYPE.get(record_type)


def get_record_types() -> Mapping[str, type]:
    """Return the registered types of all imported modules, by tag."""
    return _TYPE_BY_TAG


@cache
def _get_keys(record_type: type) -> Mapping[str, Key]:
    field_keys = {}
    for base in reversed(record_type.__mro__):
        for attribute, annotation in inspect.get_annotations(base).items():
            keys = [key for key in getattr(annotation, "__metadata__", ()) if isinstance(key, Key)]
            if not keys:
                raise TypeError(f"{base.__name__}.{attribute} must be annotated with a Key.")
            field_keys[attribute] = keys[0]
    return field_keys


def get_field_keys(record_type: type) -> Mapping[str, str | None]:
    """Return the key of each field by attribute name, including inherited fields.

    The key is None for a `NOT_STORED` field. A field without a `Key` raises TypeError, so that a
    new field cannot be omitted from files by accident.
    """
    return {attribute: key.name for attribute, key in _get_keys(record_type).items()}


def get_stored_fields(record: object) -> dict[str, Any]:
    """Return the values of the stored fields of `record`, by key."""
    record_type: type = type(record)
    return {
        key.name: getattr(record, attribute)
        for attribute, key in _get_keys(record_type).items()
        if key.name and not (key.is_optional and getattr(record, attribute) is None)
    }


def build_record(tag: str, stored_fields: Mapping[str, Any]) -> Any:
    """Construct the record with this `tag` from its field values by key."""
    if tag not in _TYPE_BY_TAG:
        raise ValueError(f"unknown record tag {tag!r}")
    record_type = _TYPE_BY_TAG[tag]
    values = dict.fromkeys(_get_keys(record_type))
    for attribute, key in _get_keys(record_type).items():
        if key.name and (key.name in stored_fields or not key.is_optional):
            values[attribute] = stored_fields[key.name]
    return record_type(**values)
