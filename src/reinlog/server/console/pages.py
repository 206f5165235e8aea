"""What every request to the console goes through, and its pages other than a session's."""

import asyncio
import re
import time
from collections.abc import Sequence
from contextlib import aclosing
from functools import partial
from importlib.resources import files
from urllib.parse import quote, urlencode

from aiohttp import web

from reinlog.events import Json
from reinlog.insight import charts, costs
from reinlog.server.api.routes import as_refusal, told
from reinlog.server.console import session_page
from reinlog.server.console.folds import Folds
from reinlog.server.console.logins import COOKIE, SECONDS, Logins, has_form_token, is_from_another_site
from reinlog.server.console.visit import HEADERS, Page, Visit, position, redirect
from reinlog.server.limits import MAX_FORM_BYTES, MAX_LOGIN_BYTES
from reinlog.server.problems import Refused
from reinlog.server.records import (
    AgentRecord,
    Deployment,
    DeploymentRun,
    Environment,
    R,
    Served,
    new_id,
    require_active,
)
from reinlog.server.schedules import DEFAULT_ENVIRONMENT, upcoming
from reinlog.server.services import Services
from reinlog.server.sessions import Delivery
from reinlog.text import well_formed

_PER_PAGE, _MOST_CHOICES, _DAYS = 50, 100, 30
_OUR_PATH = re.compile(r"/(\w[\w/%.~?=&+-]*)?", re.A)
_FILES = {"console.css": "text/css", "console.js": "text/javascript", "icon.svg": "image/svg+xml"}


async def sessions(visit: Visit) -> web.Response:
    query: Json = {name: visit.query(name) for name in ("search", "status", "before")}
    found = await visit.services.store.sessions(limit=_PER_PAGE + 1, user=None, **query)
    older = f"/?{urlencode(query | {'before': found[-2].session_id})}" if len(found) > _PER_PAGE else None
    agents = await _choices(visit, AgentRecord, [*visit.services.catalogue.files])
    environments = await _choices(visit, Environment, [DEFAULT_ENVIRONMENT])
    return visit.render(
        "sessions.html", sessions=found[:_PER_PAGE], older=older, agents=agents, environments=environments, **query
    )


async def _choices(visit: Visit, kind: type[R], own: Sequence[str]) -> list[R]:
    """The server's own, and then the newest of those that clients have made."""
    first = await visit.records.get_many(kind, own)
    newest = await visit.records.find(kind, states=["active"], limit=_MOST_CHOICES)
    return [*first.values(), *(one for one in newest if one.id not in first)]


async def start_session(visit: Visit) -> web.Response:
    agent = require_active(await visit.records.need(AgentRecord, visit.field("agent")))
    environment = require_active(await visit.records.need(Environment, visit.field("environment")))
    session = Served(id=new_id("sesn"), agent_id=agent.id, agent_version=agent.version, environment_id=environment.id)
    (delivery := Delivery()).add_message([visit.field("message")])
    await visit.services.sessions.create(session, delivery)
    return redirect(f"/sessions/{session.id}")


async def spend(visit: Visit) -> web.Response:
    days = [time.strftime("%Y-%m-%d", time.gmtime(time.time() - back * 86_400)) for back in reversed(range(_DAYS))]
    spent = await visit.services.store.spend(since=days[0])
    by_day = {row["day"]: row for row in costs.tabulate(spent, ["day"], None)}
    rows = [by_day.get(day, {"day": day, "priced_cost_usd": 0, "calls": 0}) for day in days]
    return visit.render(
        "spend.html",
        total=costs.tabulate(spent, [], None)[0],
        today=rows[-1],
        chart=charts.stacked(rows, lambda row: [row["priced_cost_usd"]], lambda row: row["day"][5:]),
        tables={name: costs.tabulate(spent, [name], None)[:20] for name in costs.DIMENSIONS[1:]},
        saving=costs.cascade_saving(spent),
    )


async def schedules(visit: Visit) -> web.Response:
    rows, last, older = list[object](), 0, None
    found = visit.records.scan(Deployment, states=["active", "paused"], after=position(visit.query("before")) or None)
    async with aclosing(found):
        async for at, deployment in found:
            if len(rows) == _PER_PAGE:
                older = f"/schedules?before={last}"
                break
            runs = await visit.records.find(DeploymentRun, parent=deployment.id, limit=5)
            shown = [(run, await visit.info(run.session_id)) for run in runs]
            rows.append((deployment, upcoming(deployment)[:1], shown))
            last = at
    return visit.render("schedules.html", rows=rows, older=older)


async def change_schedule(visit: Visit) -> web.Response:
    deployment, schedules = require_active(await visit.records.need(Deployment, visit.id)), visit.services.schedules
    if (action := visit.request.match_info["action"]) != "run":
        await (schedules.pause if action == "pause" else schedules.unpause)(deployment.id)
    elif session_id := (await schedules.run_now(deployment)).session_id:
        return redirect(f"/sessions/{session_id}")
    return redirect("/schedules")


async def _log_in(logins: Logins, visit: Visit) -> web.Response:
    request, target = visit.request, visit.request.query.get("next", "/")
    if request.method != "POST":
        return visit.render("login.html", is_wrong=False)
    if (token := await logins.begin(visit.field("key"))) is None:
        await asyncio.sleep(0.5)
        return visit.render("login.html", status_code=401, is_wrong=True)
    response = redirect(target if _OUR_PATH.fullmatch(target) else "/")
    is_https = request.secure or request.headers.get("origin", "").startswith("https://")
    response.set_cookie(COOKIE, token, max_age=SECONDS, httponly=True, samesite="Lax", secure=is_https)
    return response


async def _log_out(logins: Logins, visit: Visit) -> web.Response:
    await logins.end(visit.token)
    (response := redirect("/login")).del_cookie(COOKIE)
    return response


async def _handle(
    services: Services, logins: Logins, folds: Folds, page: Page, request: web.Request
) -> web.StreamResponse:
    visit, is_login = Visit(request, services, folds), request.path == "/login"
    try:
        visit.token = token if await logins.is_valid(token := request.cookies.get(COOKIE, "")) else ""
        if not visit.token and not is_login:
            if request.method != "GET":
                raise Refused(401, "Your login has ended. Open the console again.")
            return redirect(f"/login?next={quote(well_formed(request.raw_path))}")
        if request.method == "POST":
            if is_from_another_site(request):
                raise Refused(403, "This request did not come from the console.")
            await visit.read_form(MAX_LOGIN_BYTES if is_login else MAX_FORM_BYTES)
            if not is_login and not has_form_token(visit.token, visit.form.get("token")):
                raise Refused(403, "This form is out of date. Reload the page.")
        return await page(visit)
    except Exception as error:
        refused = as_refusal(error)
        return visit.render("problem.html", status_code=refused.status, message=told(refused))


async def _file(body: bytes, content_type: str, request: web.Request) -> web.Response:
    return web.Response(body=body, content_type=content_type, charset="utf-8", headers=HEADERS)


def add_console(app: web.Application, services: Services) -> None:
    logins, folds = Logins(services.records, services.keys), Folds(services.store)
    pages: list[tuple[str, str, Page]] = [
        ("GET", "/", sessions),
        ("POST", "/sessions", start_session),
        ("GET", "/spend", spend),
        ("GET", "/schedules", schedules),
        ("POST", "/schedules/{id}/{action:pause|unpause|run}", change_schedule),
        ("GET", "/login", partial(_log_in, logins)),
        ("POST", "/login", partial(_log_in, logins)),
        ("POST", "/logout", partial(_log_out, logins)),
        *session_page.PAGES,
    ]
    for method, path, page in pages:
        app.router.add_route(method, path, partial(_handle, services, logins, folds, page))
    for name, content_type in _FILES.items():
        shared = files("reinlog.insight").joinpath("report.css").read_bytes() if name == "console.css" else b""
        app.router.add_get(
            f"/{name}", partial(_file, shared + files(__package__).joinpath(name).read_bytes(), content_type)
        )
