"""A user's teams. They come from hub groups or the admin's config; a request only picks one."""

from typing import TYPE_CHECKING

from jupyterhub.utils import maybe_future

from gpu_spawner.hub.errors import Refusal

if TYPE_CHECKING:
    from gpu_spawner.hub.spawner import GPUSpawner


async def teams_of(spawner: "GPUSpawner", known: set[str]) -> list[str]:
    if callable(spawner.teams):
        return list(await maybe_future(spawner.teams(spawner)) or ())
    if spawner.teams is not None:
        return list(spawner.teams)
    return sorted({group.name for group in spawner.user.groups} & known)


def pick_team(teams: list[str], asked: object, remembered: object = None) -> str:
    """An empty name means the default team."""
    if asked and asked not in teams:
        yours = f"one of your teams: {', '.join(teams)}" if teams else "left out: you have no team"
        raise Refusal(f'The option "team" must be {yours}.')
    return next(
        (team for team in (asked, remembered, *teams) if team in teams and isinstance(team, str)),
        "",
    )
