"""The `reinlog` command: parse, call, print."""

import os
import sys
from collections.abc import Callable

from cyclopts import App, CycloptsError, Parameter

from reinlog.cli import analyze, chat, cost, memory, migrate, proxy, recordings, run, serve, sessions, starting
from reinlog.cli.terminal import Exit, printable
from reinlog.errors import ReinlogError
from reinlog.text import well_formed


def _version() -> str:
    from importlib.metadata import version

    return version("reinlog")


app = App(
    name="reinlog",
    help="Run LLM agents with a journal, a hard budget and loops that end.",
    version=_version,
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
)
_COMMANDS: list[Callable[..., object]] = [
    *(starting.init, starting.doctor, run.run, chat.chat),
    *(sessions.sessions, sessions.show, sessions.approve, sessions.deny, sessions.cancel),
    *(analyze.analyze, cost.cost, recordings.replay, recordings.fork, recordings.export, sessions.prune),
    *(proxy.proxy, serve.serve, serve.worker, migrate.migrate),
]
for _command in _COMMANDS:
    app.command(_command, sort_key=len(list(app)))
memory.app.sort_key = len(list(app))
app.command(memory.app)


def main() -> None:
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        # Under cron the locale is often ASCII, and the text Vietnamese.
        if stream and hasattr(stream, "reconfigure"):
            stream.reconfigure(encoding="utf-8", errors="replace")
    try:
        code = app([well_formed(word) for word in sys.argv[1:]], exit_on_error=False) or Exit.SUCCESS
        sys.stdout.flush()
    except CycloptsError:
        code = Exit.WRONG_INPUT
    except ReinlogError as error:
        print(f"reinlog: {printable(str(error))}", file=sys.stderr)
        code = Exit.WRONG_INPUT
    except KeyboardInterrupt:
        code = Exit.INTERRUPTED
    except OSError as error:  # the output's reader has gone, or its disk is full
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            print(f"reinlog: {error}", file=sys.stderr)
        code = Exit.FAILED
    sys.exit(code)
