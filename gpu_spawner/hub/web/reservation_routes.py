"""`/hub/api/gpus/reservations`: list, make and cancel reservations and maintenance."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from jupyterhub.apihandlers.base import APIHandler
from tornado.web import HTTPError

from gpu_spawner.formats.kind import FormatError
from gpu_spawner.formats.reservation import FieldError
from gpu_spawner.hub.connection import shared_queue
from gpu_spawner.hub.web.control_routes import require_control
from gpu_spawner.hub.web.viewer import namespace_of, sees_all
from gpu_spawner.queue import QueueError, reservations


class ReservationsHandler(APIHandler):  # type: ignore[misc]
    async def get(self) -> None:
        if not sees_all(self):
            raise HTTPError(403, "This needs the scope read:servers, for all users.")
        self.set_header("Cache-Control", "no-store")
        self.write(msgspec.json.encode(reservations.bookings(await shared_queue())))

    async def post(self) -> None:
        """The body is the resource's spec, with a `name`. `dryRun` only checks it."""
        require_control(self)
        spec = self.get_json_body()
        if not (isinstance(spec, dict) and isinstance(name := spec.pop("name", None), str)):
            raise HTTPError(400, 'Send an object with a "name" and the fields of a Reservation.')
        if not isinstance(dry_run := spec.pop("dryRun", False), bool):
            raise HTTPError(400, "dryRun: write true or false.")
        queue = await shared_queue()
        with _as_http_errors(refused=409):
            booking = await reservations.reserve(
                queue, namespace_of(self, queue), name.strip(), spec, dry_run=dry_run
            )
        if not dry_run:
            self.log.info("%s made reservation %s", self.current_user.name, booking.name)
            self.set_status(201)
        self.write(msgspec.json.encode(booking))


class ReservationHandler(APIHandler):  # type: ignore[misc]
    async def delete(self, name: str) -> None:
        require_control(self)
        with _as_http_errors(refused=404):
            await reservations.cancel(await shared_queue(), name)
        self.log.info("%s cancelled reservation %s", self.current_user.name, name)
        self.write({"message": f'Cancelled "{name}".'})


@contextmanager
def _as_http_errors(refused: int) -> Iterator[None]:
    try:
        yield
    except FieldError as error:
        raise HTTPError(400, 'Check "%s": %s', error.field, error.problem) from None
    except FormatError as error:
        raise HTTPError(400, "%s", error) from None
    except reservations.Refused as error:
        raise HTTPError(refused, "%s", error) from None
    except QueueError as error:
        raise HTTPError(503, "%s", error) from None
