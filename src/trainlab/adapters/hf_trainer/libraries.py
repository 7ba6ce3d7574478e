"""Recognise the objects of an optional library, without importing it."""


def classes_from(thing: object, package: str) -> list[type]:
    """Its class and the bases of that, as far as this package defines them."""
    return [cls for cls in type(thing).__mro__ if cls.__module__.startswith(f"{package}.")]


def comes_from(thing: object, package: str) -> bool:
    return bool(classes_from(thing, package))
