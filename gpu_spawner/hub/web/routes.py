"""The routes that we add to the hub."""

from typing import Any

from gpu_spawner.hub.jobs.controller import JobController
from gpu_spawner.hub.upstream.handlers import in_place_of_base
from gpu_spawner.hub.web import (
    gpu_page,
    hub_pages,
    job_routes,
    panel_routes,
    queue_routes,
    runs_page,
    server_routes,
    usage_page,
)
from gpu_spawner.queue.controls import Control

_SERVER = r"(?P<user_name>[^/]+)/?(?P<server_name>[^/]*)"
_ACTION = "(?P<action>keep|extend|meanwhile|switch|resume|give-back)"
_CONTROL = f"(?P<control>{'|'.join(Control)})"

_JOBS = r"/api/gpus/users/(?P<user_name>[^/]+)/jobs"
_JOB = rf"{_JOBS}/(?P<job_id>[0-9]{{1,9}})"

_ROUTES = (
    (r"/gpus", gpu_page.GpuPageHandler),
    (r"/gpus/usage", usage_page.UsagePageHandler),
    (r"/api/gpus/usage", usage_page.UsageHandler),
    (r"/gpus/runs", runs_page.RunsPageHandler),
    (r"/api/gpus/runs", runs_page.RunsHandler),
    (r"/api/gpus", queue_routes.OverviewHandler),
    (rf"/api/gpus/{_CONTROL}/(?P<namespace>[^/]+)/(?P<name>[^/]+)", queue_routes.ControlHandler),
    (r"/api/gpus/reservations", queue_routes.ReservationsHandler),
    (r"/api/gpus/reservations/(?P<name>[^/]+)", queue_routes.ReservationHandler),
    (r"/api/gpus/budgets", queue_routes.BudgetsHandler),
    (r"/api/gpus/budgets/(?P<name>[^/]+)", queue_routes.BudgetHandler),
    (r"/api/gpus/budgets/(?P<name>[^/]+)/top-up", queue_routes.TopUpHandler),
    (rf"/api/gpu/preview/{_SERVER}", server_routes.PreviewHandler),
    (rf"/api/gpu/job-form/{_SERVER}", panel_routes.FormHandler),
    (rf"/api/gpu/server/{_SERVER}", server_routes.StatusHandler),
    (rf"/api/gpu/ending/(?P<key>[^/]+)/{_SERVER}", server_routes.EndingHandler),
    (rf"/api/gpu/use/{_SERVER}", server_routes.UseHandler),
    (rf"/api/gpu/leave/{_SERVER}", server_routes.LeaveHandler),
    (rf"/api/gpu/{_ACTION}/{_SERVER}", server_routes.ActionHandler),
    *in_place_of_base(hub_pages.SpawnHandler),
    *in_place_of_base(hub_pages.StopHandler),
)


def routes(jobs: JobController) -> list[tuple[Any, ...]]:
    return [
        *_ROUTES,
        (_JOBS, job_routes.JobsHandler, {"jobs": jobs}),
        (_JOB, job_routes.JobHandler, {"jobs": jobs}),
        (rf"{_JOB}/stop-server", job_routes.StopServerHandler, {"jobs": jobs}),
        (rf"/api/gpu/job-panel/{_SERVER}", panel_routes.PanelHandler, {"jobs": jobs}),
    ]
