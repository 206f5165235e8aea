"""The diagnostics preset: commands that only look, each with the options that keep it so.

Options are listed, not excluded. That also refuses abbreviations (`--vacuum-s`), clusters (`sort -ro FILE`) and
options of versions yet to come.
"""

import re
from functools import cache
from typing import NamedTuple


class Known(NamedTuple):
    flags: str = ""  # letters, then long names
    valued: str = ""  # likewise, for options that take a value
    operands: str = ".*"  # a pattern for all of them, joined by spaces
    reads: int | None = None  # from this operand on they name files, whose content is shown
    needs_host: bool = False


_GREP = Known(
    "EFPiIvwxcloqsbnHhaz --color --colour --ignore-case --invert-match --count --line-number --only-matching "
    "--extended-regexp --fixed-strings --line-buffered --text",
    "eABCm --max-count --context --before-context --after-context",
    reads=1,
)
_HEAD = Known("qv", "nc --lines --bytes", reads=0)
_SYSTEMCTL_VERBS = (
    "status|show|cat|is-active|is-enabled|is-failed|is-system-running|list-units|list-unit-files|list-timers"
    "|list-sockets|list-jobs|list-dependencies"
)
_FIND_TESTS = (
    "-name -iname -path -ipath -regex -iregex -type -size -mtime -mmin -atime -amin -ctime -cmin -newer -newermt -user "
    "-group -perm -links -inum -maxdepth -mindepth -printf"
)
PRESET = {
    "systemctl": Known(
        "alq --no-pager --all --failed --full --plain --no-legend --quiet --value --reverse",
        "ntpo --lines --type --state --property --output",
        f"(({_SYSTEMCTL_VERBS})( .*)?)?",
        needs_host=True,
    ),
    "journalctl": Known(
        "abekqrxl --no-pager --boot --dmesg --reverse --quiet --utc --all --catalog --disk-usage --list-boots "
        "--no-hostname --system --pager-end",
        "unpSUogt --unit --lines --priority --since --until --output --grep --identifier",
        r"(([\w.]+=\S*+|-?\d++) ?)*",
        needs_host=True,
    ),
    "ss": Known("HOnaltuxwpeomis46 --summary --listening --tcp --udp --numeric --processes --all", needs_host=True),
    "ip": Known(
        " -br -brief -s -stats -j -json -o -c",
        operands=r"(a|addr|address|r|route|link|neigh)( (show|list)( [\w.:/-]+)*)?",
        needs_host=True,
    ),
    "dmesg": Known("Tktx --ctime --kernel --nopager", "l --level --since --until", "", needs_host=True),
    "docker": Known(
        "aqt --all --quiet --no-stream --no-trunc --timestamps",
        "n --tail --since --until --filter --format",
        r"ps|images|stats|system df|logs [\w.-]+",
        needs_host=True,
    ),
    "lsof": Known("nP +L1", "ip", r"(\+L1)?", needs_host=True),
    "openssl s_client": Known(
        " -brief -showcerts -status -tls1_2 -tls1_3 -verify_return_error",
        " -connect -servername -starttls -alpn -verify_hostname",
        "",
        needs_host=True,
    ),
    "openssl x509": Known(
        " -noout -text -dates -startdate -enddate -subject -issuer -serial -fingerprint -sha256",
        " -in -checkend -checkhost -ext -inform -nameopt",
        "",
    ),
    "cat": Known("nAbsv", reads=0),
    "head": _HEAD,
    "tail": _HEAD,
    "grep": _GREP,
    "egrep": _GREP,
    "zcat": Known(reads=0),
    "wc": Known("lwcmL", reads=0),
    "sort": Known("bdfghnMrsuV --reverse --numeric-sort --human-numeric-sort --unique", "kt --key", reads=0),
    "uniq": Known("cdiu --count", "fsw", r"\S*", reads=0),  # a second file would be written
    "cut": Known("s", "bcdf --delimiter --fields", reads=0),
    "tr": Known("cds"),
    "echo": Known("ne"),
    "ls": Known("1aAdFhilnrRStLsu --color --full-time --all --human-readable", " --sort --time-style"),
    "stat": Known("Lf", "c --format"),
    "df": Known("ahHiklmPT --output --total --inodes --human-readable", "txB --type --exclude-type"),
    "du": Known("abchkmsSx --inodes --apparent-size --summarize", "dtB --max-depth --threshold --exclude"),
    "find": Known(" -print -ls -xdev -mount -empty -prune -not -o -a -or -and -daystart -depth", " " + _FIND_TESTS),
    "free": Known("bkmghtw", operands=""),
    "uptime": Known("ps", operands=""),
    "uname": Known("amnrsv", operands=""),
    "hostname": Known("fs", operands=""),
    "date": Known("uRI --utc --iso-8601", "d --date", r"(\+.*)?"),  # any other operand sets the clock
    "id": Known("ugGn"),
    "nproc": Known(operands=""),
    "vmstat": Known("aswd", "S", r"[\d ]*"),
    "lsblk": Known("abfl", "o"),
    "pgrep": Known("acflx", "u"),
}
# Its options mean different things in different company, and some show other processes' environments.
_PS = re.compile(r"(aux[fw]*|-e[fF]w*|(-e|-p [\d,]+ -|-C \w+ -)o (?!.*environ)[\w,%=]+)( --sort[= ][\w,%+-]+)?")
_NUMBER = re.compile(r"-\d+")
# An option whose value is optional would leave one that starts with a dash to be read as another option.
_NEGATIVE_VALUE = re.compile(r"-\d+( ?[a-zA-Z]+)?")
_SYSTEM_FACTS = re.compile(r"/proc/(meminfo|cpuinfo|loadavg|uptime|mounts|mdstat|pressure/\w+)|/etc/os-release")


class Reading(NamedTuple):
    """What a harmless command would touch."""

    needs_host: bool
    files: list[str]
    connects_to: str | None = None


class NotHarmless(Exception):
    pass


def read_command(argv: list[str]) -> Reading:
    """Raises NotHarmless, with the reason, unless the preset knows that this command changes nothing."""
    name, arguments = (" ".join(argv[:2]), argv[2:]) if argv[0] == "openssl" else (argv[0], argv[1:])
    if name == "ps":
        if not _PS.fullmatch(" ".join(arguments)):
            raise NotHarmless("ps is allowed as `ps aux`, `ps -ef` or `ps -eo FIELDS`, with --sort")
        return Reading(False, [])
    if (known := PRESET.get(name)) is None:
        raise NotHarmless(f"{name} is not among them")
    values, operands = _split(name, known, arguments)
    if not re.fullmatch(known.operands, " ".join(operands), re.S):
        raise NotHarmless(f"{name} is not allowed with {' '.join(operands) or 'nothing else'}")
    files = [] if known.reads is None else operands[0 if "-e" in values else known.reads :]
    files = [file for file in files + values.get("-in", []) if file != "-" and not _SYSTEM_FACTS.fullmatch(file)]
    connects_to = values.get("-connect", ["localhost"])[-1] if name == "openssl s_client" else None
    return Reading(known.needs_host, files, connects_to)


@cache
def _options(listed: str) -> set[str]:
    letters, *names = listed.split(" ")
    return {*names, *(f"-{letter}" for letter in letters)}


def _split(name: str, known: Known, arguments: list[str]) -> tuple[dict[str, list[str]], list[str]]:
    flags, valued = _options(known.flags), _options(known.valued)
    values: dict[str, list[str]] = {}
    operands: list[str] = []
    words = iter(arguments)
    for word in words:
        if word == "-" or not word.startswith("-"):
            operands.append(word)
        elif word not in flags and not _NUMBER.fullmatch(word):
            option, value = _last_option(name, word, flags, valued)
            if option in valued and value is None:
                value = next(words, "")
                if value.startswith("-") and not _NEGATIVE_VALUE.fullmatch(value):
                    raise NotHarmless(f"{name} {option} is not allowed with {value}")
            values.setdefault(option, []).append(value or "")
    return values, operands


def _last_option(name: str, word: str, flags: set[str], valued: set[str]) -> tuple[str, str | None]:
    """The option that a word ends with, and the value that is attached to it."""
    if word in valued:
        return word, None
    if word.startswith("--"):
        option, _, value = word.partition("=")
        if value and option in flags | valued:
            return option, value
    elif name not in ("ip", "find") and not name.startswith("openssl"):  # these have no clusters
        for index, letter in enumerate(word[1:], 2):
            if f"-{letter}" in valued:
                return f"-{letter}", word[index:] or None
            if f"-{letter}" not in flags:
                break
        else:
            return f"-{word[-1]}", None
    raise NotHarmless(f"{name} is not allowed with {word}")
