"""What a start from the spawn page leaves remembered: only what its user changed.

The page may be filled in with less than is remembered, while a model's nodes are away, and its
one-click offers start something else than was chosen. Neither is a new choice.
"""

from urllib.parse import parse_qs

from gpu_spawner.formats import profile as stored_keys
from gpu_spawner.formats.kind import Json
from gpu_spawner.formats.profile import Values
from gpu_spawner.hub.errors import Refusal
from gpu_spawner.hub.options import form, profile_list
from gpu_spawner.hub.options.choices import Choices
from gpu_spawner.hub.options.names import (
    DURATION,
    FORM_CHOSEN,
    GPU,
    GPU_MEMORY,
    GPU_MODEL,
    GPU_REMEMBERED,
    PROFILE,
)
from gpu_spawner.hub.options.resolve import ResolvedOptions

# Options that make one choice together, and the keys under which that is stored.
_CHOICES = {
    (GPU, GPU_MODEL, GPU_MEMORY): (stored_keys.GPU, stored_keys.GPU_MODEL, stored_keys.GPU_MEMORY),
    (DURATION,): (stored_keys.DURATION,),
    (PROFILE,): (stored_keys.SIZE,),
}


async def own_choice(
    choices: Choices, posted: dict[str, list[str]], started: ResolvedOptions
) -> tuple[Json, Values]:
    """The options for the hub to replay, and the values for the stored profile."""
    last = choices.spawner.accepted_options
    shown, fields = form.shown_in(posted), form.fields_in(posted)
    options, to_store = dict(started.options), dict(started.to_store)
    if FORM_CHOSEN in fields:
        fields = form.fields_in(parse_qs(fields[FORM_CHOSEN], keep_blank_values=True))
        fields.pop(GPU_REMEMBERED, None)
        if not (chosen := await _if_possible(choices, form.options_in(choices, fields))):
            return last, {}
        offered = (
            *profile_list.options_of(choices.profile(options)),
            GPU_MODEL,
            GPU_MEMORY,
            DURATION,
        )
        options = {k: v for k, v in options.items() if k not in offered} | chosen.options
        to_store = chosen.to_store
    for names, keys in _CHOICES.items():
        if not _is_unchanged(choices, names[0], shown, fields):
            continue
        # A value that cannot be read is worth nothing, and a first size is worth storing.
        kept = {*keys} - {
            *choices.stored.unread,
            *([] if choices.stored.size else [stored_keys.SIZE]),
        }
        to_store = {key: value for key, value in to_store.items() if key not in kept}
        # Without a stored count, the options that the hub replays are all that is remembered.
        if GPU in names and GPU in last and choices.stored.gpu is None:
            options = {name: value for name, value in options.items() if name not in names}
            options |= {name: last[name] for name in names if name in last}
    return options, to_store


def _is_unchanged(choices: Choices, name: str, shown: Json, fields: Json) -> bool:
    """A field that the page left out or disabled was not changed."""
    if name not in shown:
        return False
    if name == GPU and GPU in fields:
        return form.gpu_fields(choices, fields) == form.gpu_fields(choices, shown)
    return bool(fields.get(name, shown[name]) == shown[name])


async def _if_possible(choices: Choices, asked: Json) -> ResolvedOptions | None:
    """A choice that would have been refused is never remembered."""
    try:
        resolved = await choices.resolve(asked, {})
    except Refusal:
        return None
    return None if (await choices.trial(resolved.options)).verdict.outcome.refused else resolved
