"""The API server's refusals. All are a 403, and only the wording tells them apart."""

import re

_PASSING = ("exceeded quota: ", "status unknown for quota: ", "error looking up service account")
_PREAMBLE = re.compile(r'^\S+ "[^"]*" is (forbidden|invalid): ')
_POLICY = re.compile(r"^(ValidatingAdmissionPolicy|admission webhook) .*? denied (the )?request: ")


def will_pass(message: str) -> bool:
    """Whether the same request may succeed later, unlike one that a policy has denied."""
    return any(words in message for words in _PASSING)


def lacks_permission(message: str) -> bool:
    """Whether RBAC refused the caller, before admission saw the object."""
    return " cannot create resource " in message


def gist(message: str) -> str:
    """The part that a policy's author wrote for the person who is refused."""
    return _POLICY.sub("", _PREAMBLE.sub("", message))
