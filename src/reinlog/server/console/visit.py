"""One request to the console, and rendering its answer."""

import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, quote

from aiohttp import web

from reinlog.errors import SessionError
from reinlog.events import encode
from reinlog.insight.page import templates
from reinlog.journal import SessionInfo
from reinlog.server.api.times import iso
from reinlog.server.console.folds import Folds
from reinlog.server.console.logins import form_token
from reinlog.server.limits import MAX_FORM_FIELDS, read_body
from reinlog.server.problems import Refused
from reinlog.server.services import Services
from reinlog.text import head_and_tail, one_line, well_formed

HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}
TEMPLATES = templates(__package__)
TEMPLATES.filters |= {
    "iso": iso,
    "path": lambda text: quote(text, safe=""),
    "pretty": lambda value: json.dumps(value, indent=2, ensure_ascii=False),
    "clip": head_and_tail,
    "brief": lambda input: one_line(
        " ".join(v if isinstance(v, str) else encode(v).decode() for v in input.values()), 200
    ),
}


class Visit:
    def __init__(self, request: web.Request, services: Services, folds: Folds) -> None:
        self.request, self.services, self.records, self.folds = request, services, services.records, folds
        self.token = ""  # of its login
        self.id = well_formed(request.match_info.get("id", ""))
        self.form: dict[str, str] = {}

    async def read_form(self, most_bytes: int) -> None:
        if self.request.content_type != "application/x-www-form-urlencoded":
            raise Refused(415, "The console takes only its own forms.")
        body = await read_body(self.request, most_bytes)
        try:
            self.form = dict(parse_qsl(body.decode(), max_num_fields=MAX_FORM_FIELDS))
        except ValueError:
            raise Refused(400, "The console takes only its own forms.") from None

    def query(self, name: str) -> str:
        return well_formed(self.request.query.get(name, "").strip()[:256])

    def field(self, name: str) -> str:
        return self.form.get(name, "").replace("\r\n", "\n")

    async def info(self, session_id: str | None) -> SessionInfo | None:
        with suppress(SessionError):
            return await self.services.store.session(session_id) if session_id else None
        return None

    def render(self, template: str, *, status_code: int = 200, **values: Any) -> web.Response:
        token = self.token and form_token(self.token)
        page = TEMPLATES.get_template(template).render(values, token=token, here=self.request.path)
        return web.Response(text=well_formed(page), status=status_code, content_type="text/html", headers=HEADERS)


Page = Callable[[Visit], Awaitable[web.StreamResponse]]


def position(text: str) -> int:
    """In a list or a journal; 0 for what is none."""
    return int(text) if text.isdecimal() and len(text) < 16 else 0


def redirect(path: str) -> web.Response:
    return web.Response(status=303, headers=HEADERS | {"location": path})
