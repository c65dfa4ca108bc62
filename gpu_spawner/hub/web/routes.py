"""The routes that we add to the hub."""

from gpu_spawner.hub.upstream.handlers import in_place_of_base
from gpu_spawner.hub.web import gpu_page, hub_pages, queue_routes, server_routes, usage_page
from gpu_spawner.queue.controls import Control

_SERVER = r"(?P<user_name>[^/]+)/?(?P<server_name>[^/]*)"
_ACTION = "(?P<action>keep|extend|meanwhile|switch|resume|give-back)"
_CONTROL = f"(?P<control>{'|'.join(Control)})"

ROUTES = (
    (r"/gpus", gpu_page.GpuPageHandler),
    (r"/gpus/usage", usage_page.UsagePageHandler),
    (r"/api/gpus/usage", usage_page.UsageHandler),
    (r"/api/gpus", queue_routes.OverviewHandler),
    (rf"/api/gpus/{_CONTROL}/(?P<namespace>[^/]+)/(?P<name>[^/]+)", queue_routes.ControlHandler),
    (r"/api/gpus/reservations", queue_routes.ReservationsHandler),
    (r"/api/gpus/reservations/(?P<name>[^/]+)", queue_routes.ReservationHandler),
    (rf"/api/gpu/preview/{_SERVER}", server_routes.PreviewHandler),
    (rf"/api/gpu/server/{_SERVER}", server_routes.StatusHandler),
    (rf"/api/gpu/ending/(?P<key>[^/]+)/{_SERVER}", server_routes.EndingHandler),
    (rf"/api/gpu/use/{_SERVER}", server_routes.UseHandler),
    (rf"/api/gpu/leave/{_SERVER}", server_routes.LeaveHandler),
    (rf"/api/gpu/{_ACTION}/{_SERVER}", server_routes.ActionHandler),
    *in_place_of_base(hub_pages.SpawnHandler),
    *in_place_of_base(hub_pages.StopHandler),
)
