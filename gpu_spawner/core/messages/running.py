"""Sentences for a notebook user whose server runs: its state, its warnings and its buttons."""

from gpu_spawner.core.messages.phrases import duration, plural
from gpu_spawner.core.model.verdict import Outcome

STOPPED = "Your server is not running."
STARTING = "Your server is starting."
RUNNING = "Your server is running."
STARTED_AGAIN = "This server was stopped, and has been started again. Reload the page to go on."
BUSY = "Your server is starting or stopping. Try again when that is over."
SLOW_TO_STOP = "Your server is taking long to stop. Start it again from the hub's home page."

CANCEL = "Cancel the start"
CANCELLED = "You have cancelled the start. Your server is not running."
RESUME = "Go on waiting"
RESUMED = "You are back in line."
PLACE_LOST = "Your place is no longer kept. Start your server to join the line again."
PLACE_EXPIRED = f"Your wait was interrupted, and you did not come back in time. {PLACE_LOST}"
OFFER_MISSED = f"Your turn came while your wait was interrupted. {PLACE_LOST}"

KEEP = "Keep it"
NOT_WARNED = "Your server is not about to be stopped as idle, so there is nothing to do."
LIMIT_WARNING = "Your server is about to reach its time limit, and will be stopped. Save your work."
RECLAIM_WARNING = (
    "Your server will be stopped, because work with a stronger claim to the quota needs its room. "
    "Save your work."
)
RESERVED_WARNING = (
    "Your server will be stopped, because its GPUs are reserved for another team. Save your work."
)
MAINTENANCE_WARNING = (
    "Your server will be stopped, because its machine is due for maintenance. Save your work."
)

NO_GPU_HELD = "Your server has no GPU to give back."
GIVE_BACK_CONFIRM = (
    "Restart your server without a GPU? Your files are kept, but running kernels are stopped."
)
GIVEN_BACK = "Thank you. Your server is restarting without a GPU."
ONLY_WITH_GPUS = "This kind of server cannot run without its GPU. Choose another kind."

# A server that runs without its GPUs, and keeps its place in line.
WORK_WITHOUT_GPUS = "Work without a GPU meanwhile"
JOIN_WITHOUT_GPUS = "Join the line, and work without a GPU meanwhile"
STARTING_WITHOUT_GPUS = (
    "Your server is starting without a GPU, and you keep your place in line. "
    "When your turn comes, you will be asked whether to switch."
)
RUNNING_WITHOUT_GPUS = "Your server is running without a GPU, and you keep your place in line."
CANNOT_START_WITHOUT_GPUS = "This server cannot start without a GPU now, so it goes on waiting."
NO_ROOM_WITHOUT_GPUS = "There is no room for your server even without a GPU, so it goes on waiting."
NOT_WAITING = "Your server is not waiting in line."
BAD_MEANWHILE_OPTION = 'The option "gpu_meanwhile" must be true or false.'

SWITCH = "Switch to the GPU"
SWITCH_CONFIRM = (
    "Restart your server with the GPU? Your saved files stay. "
    "Running notebooks stop, and their variables are lost."
)
SWITCHING = "Your server is restarting with the GPU."
LEAVE = "Leave the line"
LEAVE_CONFIRM = "Give up your place in line? Your server goes on running without a GPU."
STILL_FREE = "Your turn has passed, but you can still switch until somebody else takes the GPU."
NO_OFFER = "It is not your turn now. Your server has not been restarted."
NO_ANSWER = "The queue did not answer, so nothing has changed. Try again."
REMOVED = "Your request for a GPU was removed from the queue."
_TO_REJOIN = "To join the line again, stop your server and start it with a GPU."


def has_gpus(count: int) -> str:
    return f"Your server has {plural(count, 'GPU')}."


def maintenance_due(when: str, stops: bool) -> str:
    fate = "will be stopped" if stops else "may be cut off"
    return (
        f"Your server's machine is due for maintenance from {when}, so your server {fate}. "
        f"Save your work."
    )


def started(gpus_given: str) -> str:
    return f"Your wait is over, and your server has started. {gpus_given}".strip()


def stopping(why: str = "") -> str:
    return f"Your server is stopping. {why}".strip()


def place_kept(seconds: float, others_pass: bool) -> str:
    """Tell a user to resume their wait. With `others_pass`, no offer can lapse in that time."""
    until = "" if others_pass else "until your turn comes, "
    return (
        f"Your wait was interrupted, but your place is kept {until}for up to {duration(seconds)}. "
        f'Press "{RESUME}" on the home page, or your server will not start.'
    )


def _admin(service: str) -> str:
    return f'An admin\'s service, "{service}",' if service else "An admin"


def by_admin(service: str) -> str:
    return f"{_admin(service)} stopped it."


def taken_out_of_line(service: str) -> str:
    return f"{_admin(service)} took your last request out of the line."


def not_restarted(why: str) -> str:
    return f"Your server has stopped, but could not start again. {why}".strip()


def idle_warning(timeout: float, may_keep: bool, for_cost: bool) -> str:
    why = "its machine costs money while it runs" if for_cost else "someone is waiting for a GPU"
    button = f', or press "{KEEP}"' if may_keep else ""
    return (
        f"Your GPU has done no work for {duration(timeout)}, and {why}. "
        f"Your server will be stopped unless you run something on the GPU{button}."
    )


def idle_ending(timeout: float, for_cost: bool) -> str:
    why = "its machine was costing money" if for_cost else "someone was waiting for it"
    return f"Its GPU had been idle for {duration(timeout)}, and {why}."


def kept(timeout: float, keeps_left: int) -> str:
    again = (
        f"you can keep it {plural(keeps_left, 'more time')}"
        if keeps_left
        else "you cannot keep it again"
    )
    return f"Your server is kept. If it stays idle for another {duration(timeout)}, {again}."


def kept_enough(keeps: int) -> str:
    why = (
        f"You have kept your idle server {plural(keeps, 'time')} in a row, which is the limit."
        if keeps
        else "This hub does not let an idle server be kept."
    )
    return f"{why} Put it to work, or save your files before it stops."


def give_back(gpus: int) -> str:
    return "Give back the GPU" if gpus == 1 else "Give back the GPUs"


def offer(outcome: Outcome, offers_left: int) -> str:
    """Tell a user of an offer. It may precede the GPU, if a machine must start or work leave."""
    what = "a GPU is held for you. Switch to restart your server with it."
    if outcome is Outcome.UNKNOWN:
        what = "switch to restart your server, which may then wait for a machine with a GPU."
    elif outcome.waits:
        what = "switch to restart your server, which may then wait a few minutes for its GPU."
    otherwise = "you stay at the front" if offers_left else "you lose your place"
    return f"It is your turn: {what} If you do not, the next person goes first, and {otherwise}."


def missed_offers(count: int, limit: int) -> str:
    return f"You have missed {plural(count, 'turn')}, and have {limit - count} left."


def missed_too_many(count: int) -> str:
    return f"You missed {plural(count, 'turn')}, so you have left the line. {_TO_REJOIN}"


def waited_too_long(seconds: float) -> str:
    return (
        f"You did not get a GPU within {duration(seconds)}, so you have left the line. {_TO_REJOIN}"
    )
