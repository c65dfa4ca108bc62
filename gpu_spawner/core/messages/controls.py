"""What admins and users are told of a promotion, a hold, or a request to change a time limit."""

from gpu_spawner.core.messages.phrases import duration
from gpu_spawner.core.model.reservation import Reservation
from gpu_spawner.core.scheduling.queries.extension import Bound, Extension

HELD = "An admin has put it on hold. It keeps its place, and others pass it until it is resumed."
TO_RESUME = "An admin must resume it, with `gpu-spawner resume` or on the GPU page."

YOU_ARE_PROMOTED = "An admin has moved your request to the front of the line."
YOU_ARE_HELD = (
    "An admin has put your request on hold. You keep your place, but others go first until it is "
    "resumed."
)
YOU_ARE_RESUMED = "An admin has resumed your request, at the place that it kept."
NO_MORE_TIME = (
    "No time was added, because an admin has shortened your server's time. Ask your hub's admin "
    "if you need more."
)

EARLIER = "An admin has made a change, so your estimate is earlier than it was."
LATER = "An admin has made a change, so your estimate is later than it was."
NOW_ESTIMATED = "An admin has made a change, so your start can now be estimated."
NO_LONGER_ESTIMATED = "An admin has made a change, so the earlier estimate no longer holds."
PASSED = "An admin has put other work ahead of you."

EXTEND = "Extend"
NO_END = "Your server has no time limit to extend."
CANNOT_EXTEND = (
    "The queue on this hub cannot extend a time limit. Save your work before it is reached."
)
EXTENSION_UNANSWERED = (
    "The queue has not answered, so your server has no more time yet. Save your work, and try "
    "again in a moment."
)


def your_time_changed(seconds: int) -> str:
    if seconds > 0:
        return f"An admin has given your server {duration(seconds)} more."
    return (
        f"An admin has shortened your server's time by {duration(-seconds)}. "
        f"Save your work before it stops."
    )


def runs_into(reservation: Reservation) -> str:
    node, team = reservation.node, reservation.team
    what = f"the maintenance of node {node}" if node else f"the window of team {team}"
    then = "will be stopped when that begins" if reservation.stops else "will be in its way"
    return f"It now runs into {what} (reservation {reservation.name}), and {then}."


def time_changed(key: str, seconds: int, asked: int, left: float) -> str:
    verb = "extended" if seconds > 0 else "shortened"
    done = f"{verb} the time of {key} by {duration(abs(seconds))}, which leaves {duration(left)}."
    return done if seconds == asked else f"{done} Any less would cut into its user's warning."


def explain_extension(extension: Extension) -> str:
    added = f"Your server can run for {duration(extension.added)} longer."
    match extension.bound:
        case None:
            return added
        case Bound.LINE if extension.added:
            return f"{added} More would delay somebody who is waiting."
        case Bound.LINE:
            return (
                "No time was added, because that would delay somebody who is waiting. Save your "
                "work before your server stops, and then start it again."
            )
        case Bound.RESERVED if extension.added:
            return f"{added} After that, its machine is reserved."
        case Bound.RESERVED:
            return (
                "No time was added, because your server's machine is reserved after that. Save "
                "your work before your server stops."
            )
        case Bound.TEAM_LIMIT if extension.added:
            return f"{added} It now has as much time left as your team's limit allows."
        case Bound.TEAM_LIMIT:
            return (
                "No time was added, because your server already has as much left as your team's "
                "limit allows. Try again nearer the end."
            )
        case Bound.TOTAL_TIME if extension.added:
            return f"{added} No server may run for longer than that in all."
        case Bound.TOTAL_TIME:
            return (
                "No time was added, because no server may run for longer in all. Save your work "
                "before your server stops, and then start it again."
            )
        case Bound.BATCH_LIMIT:
            return "This work now has the longest time limit that batch work may have."
        case Bound.QUOTA:
            return (
                "No time was added, because your team is using more than its quota now allows. "
                "Save your work before your server stops."
            )
        case Bound.BUDGET if extension.added:
            return f"{added} That is all that the budget has left."
        case Bound.BUDGET:
            return (
                "No time was added, because the budget has no GPU-hours left. Save your work "
                "before your server stops, or ask your hub's admin for more hours."
            )
        case Bound.SHORTENED:
            return NO_MORE_TIME
        case Bound.NO_END:
            return NO_END
