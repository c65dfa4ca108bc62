"""Comparisons under which a later release may add to a document, but never take from it."""


def keys(document, prefix=""):
    """Every key as a dotted path. The items of a list share their list's path."""
    if isinstance(document, list):
        return {key for item in document for key in keys(item, prefix)}
    if isinstance(document, dict):
        inner = (keys(value, f"{prefix}{key}.") for key, value in document.items())
        return {prefix + key for key in document}.union(*inner)
    return set()


def missing_keys(document, released):
    """Those of the `released` paths, which are separated by white space, that have gone."""
    return set(released.split()) - keys(document)


def cut_to(released, found):
    """`found` without the keys that `released` does not have, so that the two can be compared."""
    if isinstance(released, dict) and isinstance(found, dict):
        return {key: cut_to(value, found[key]) for key, value in released.items() if key in found}
    if isinstance(released, list) and isinstance(found, list) and len(released) == len(found):
        return list(map(cut_to, released, found))
    return found
