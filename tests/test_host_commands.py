import getpass
import os
import subprocess
from pathlib import Path

import pytest
from helpers import free_port, is_running, program, serving, until, use_tool, use_tools

from reinlog import Agent, ConfigError
from reinlog.policy.routing import Router
from reinlog.policy.sandbox import Sandbox
from reinlog.policy.workspace import Workspace
from reinlog.testing import call

PRESET = "preset:diagnostics"


def route(command, *entries):
    """On a remote host, where nothing but the entries stands in a command's way."""
    router = Router(Sandbox(Workspace("."), [], False), entries or [PRESET], ["web*"], ["/var/log"])
    return router.route(command, "web1")


HARMLESS = r"""systemctl status nginx --no-pager -n 20
systemctl --failed
systemctl list-units --type=service --state failed
systemctl is-active nginx php-fpm || echo down
journalctl -u nginx --since "2 hours ago" -p err --no-pager | tail -50
journalctl -xeu nginx -b -1 -n50 --since -1h
journalctl --disk-usage; df -hT; df -i
ss -ltnp 'sport = :443' 2>&1
ip -br addr
dmesg -T | grep -i 'out of memory'
echo | openssl s_client -connect localhost:443 -servername shop.example 2>/dev/null | openssl x509 -noout -dates
openssl s_client -connect web2:443 -brief </dev/null
du -xh --max-depth=2 /var | sort -rh | head -20
find /var/log -type f -size +100M -mtime -7 \( -name '*.log' -o -name '*.gz' \) -printf '%s %p\n'
grep -c " 502 " /var/log/nginx/access.log
grep -E -e "a\|b$" /var/log/syslog | cut -d' ' -f5 | sort -k2 -t, | uniq -c
ps aux --sort=-%mem | head
ps -eo pid,rss,cmd
cat /proc/meminfo
date -u +%F
lsof -nP +L1
docker logs --tail 50 shop""".splitlines()

HARMFUL = (
    r"""systemctl restart nginx
systemctl -t status restart nginx
systemctl status -H other nginx
systemctl --now status nginx
journalctl --vacuum-size=1M
journalctl --vacuum-s 1M
journalctl -n --rotate
journalctl --cursor-file=/tmp/x
journalctl --file /etc/shadow
ss -K dst 10.0.0.1
ss -tlD /tmp/x
ip link set eth0 down
ip -b commands
ip addr flush eth0
dmesg -C
dmesg -Tc
docker rm shop
docker system prune
find /var/log -delete
find /var/log -name x -exec rm '{}' +
find /var/log -fprintf /tmp/x %p
sort -o /tmp/x /var/log/a
sort -ro /tmp/x /var/log/a
sort --out=/tmp/x /var/log/a
sort --compress-program=sh /var/log/a
uniq /var/log/a /var/log/b
date -s 2001-01-01
date 01010101
date -I 01010101
hostname other
openssl s_client -connect elsewhere.example:443
openssl s_client -connect localhost:443 -sess_out /tmp/x
echo FLUSHALL | openssl s_client -connect localhost:6379
openssl x509 -in /etc/ssl/private/key.pem
openssl x509 -out /tmp/x
cat /etc/shadow
cat /var/log/../../etc/shadow
cat /var/log/app/.env
cat /proc/1/environ
grep -e x /etc/shadow
grep -r password /var/log
grep -f /etc/shadow /var/log/a
ps auxe
ps -eo pid,environ
/tmp/df
df | sh
df; reboot
df & reboot
df > /etc/fstab
df >/dev/null /
df $(reboot)
df "`reboot`"
df ${a:=b}
df *
df {a,b}
df ~
LD_PRELOAD=/tmp/x df
df # comment
sudo df
(df)
! df""".splitlines()
    + ["df\nreboot", "d\\\nf", "cat <<E\n`reboot`\nE", "df\rreboot", "df |", ""]
    + ["journalctl " + "1" * 60 + "x", "echo FLUSHALL | openssl s_client"]
)


@pytest.mark.parametrize("command", HARMLESS)
def test_the_preset_lets_diagnostics_through_as_read_only(command):
    assert (route(command).where, route(command).read_only) == ("remote", True), route(command).reason


@pytest.mark.parametrize("command", HARMFUL)
def test_the_preset_refuses_the_rest(command):
    assert route(command).where == "refused"


@pytest.mark.parametrize(
    ("entry", "command", "expected"),
    [
        ("nginx -t", "nginx -t", "changes"),
        ("nginx -t", "nginx -t -s stop", "refused"),
        ("nginx -t", "'nginx -t'", "refused"),
        ("systemctl status *", "systemctl status", "reads"),
        ("systemctl status *", "systemctl status a b --no-pager", "reads"),
        ("systemctl status *", "systemctl status a -H other", "refused"),
        ("systemctl reload php*", "systemctl reload php-fpm", "changes"),
        ("systemctl reload php*", "systemctl reload php-fpm sshd", "refused"),
        ("journalctl *", "journalctl --vacuum-size=1", "refused"),
        ("mytool --site=* *", "mytool --site=a b", "changes"),
        ("mytool *", "mytool --force", "refused"),
        ("cat /srv/*", "cat /srv/a/b.log", "reads"),
        ("cat /srv/*", "cat /srv/../etc/shadow", "refused"),
        ("cat /srv/*", "cat /srv/shop/.env", "refused"),
        ("cat /srv/*", "cat /srv/a | head", "refused"),
    ],
)
def test_an_entry_matches_argument_by_argument(entry, command, expected):
    found = route(command, entry)
    assert ("refused" if found.where == "refused" else "reads" if found.read_only else "changes") == expected


async def test_a_host_command_gets_the_rebuilt_argv_and_no_secrets(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "site").mkdir()
    (tmp_path / "bin/mytool").write_text('#!/bin/sh\nprintf "<%s>" "$@" "$MY_SECRET"; echo oops >&2; touch ran')
    (tmp_path / "bin/mytool").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("MY_SECRET", "MARKER")
    settings = {"workspace": "site", "host_commands": ["mytool *", PRESET]}
    made = await use_tool(
        "Bash", settings, command="mytool 'a; b' \\$c 2>/dev/null | tr a A && cat ../bin/mytool || echo denied"
    )
    assert (made.output.splitlines()[0].startswith("<A; b><$c><>cat:"), made.output.endswith("denied")) == (True, True)
    assert Path("site/ran").exists()
    made = await use_tool("Bash", settings, command="mytool $HOME")
    assert "This ran in the sandbox" in made.output


@pytest.mark.parametrize(
    "settings",
    [
        {"host_commands": ["* x"]},
        {"host_commands": ["a | b"]},
        {"ssh": {"hosts": ["a"]}},
        {"sandbox": {"writable": True}},
    ],
)
def test_wrong_settings_are_refused(settings):
    with pytest.raises(ConfigError):
        Agent(tools=["Bash"], **settings)
    with pytest.raises(ConfigError, match="Add 'Bash' to tools"):
        Agent(**settings)


@pytest.fixture
def ssh(tmp_path):
    sshd, port = program("sshd"), free_port()
    for key in ("host_key", "user_key"):
        subprocess.run([program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    options = {
        "ListenAddress": f"127.0.0.1:{port}",
        "HostKey": tmp_path / "host_key",
        "StrictModes": "no",
        "PidFile": "none",
    }
    options |= {"AuthorizedKeysFile": tmp_path / "user_key.pub", "UsePAM": "yes" if os.geteuid() == 0 else "no"}
    Path("sshd_config").write_text("".join(f"{name} {value}\n" for name, value in options.items()))
    Path("known_hosts").write_text(f"[127.0.0.1]:{port} {Path('host_key.pub').read_text()}")
    Path("ssh_config").write_text(
        f"Host down\nPort {free_port()}\nHost *\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\nIdentitiesOnly yes\n"
        f"IdentityFile {tmp_path}/user_key\nUserKnownHostsFile {tmp_path}/known_hosts\nIdentityAgent none\n"
    )
    with serving([sshd, "-D", "-f", tmp_path / "sshd_config"], port):
        hosts = {"hosts": ["web*", "down"], "config": str(tmp_path / "ssh_config")}
        yield {"tools": ["Bash"], "ssh": hosts, "sandbox": {"readable": [str(tmp_path / "logs")]}}


async def test_commands_run_on_named_hosts_through_a_real_sshd(ssh, tmp_path):
    log = tmp_path / "logs/it's $(odd).log"
    log.parent.mkdir()
    log.write_text("lỗi 502\nok\n")
    tries = [
        (
            "web1",
            f'grep lỗi "{tmp_path}"/logs/it\\\'s\\ \\$\\(odd\\).log | wc -l; printenv SSH_CONNECTION; cat',
            "ok",
            "1\n127.0.0.1",
        ),
        ("web1", "ls /no/such/folder", "error", "Exit code 2"),
        ("web1", f"find {tmp_path}/logs -delete", "denied", "find is not allowed with -delete"),
        ("web1", f"cat {tmp_path}/user_key", "denied", "not among the readable paths"),
        ("other", "uptime", "denied", "not one of the named hosts"),
        ("root@web1", "uptime", "denied", "not one of the named hosts"),
        ("web1 -oProxyCommand=x", "uptime", "denied", "not one of the named hosts"),
        ("down", "printenv SSH_CONNECTION", "error", "Connection refused"),
    ]
    turn = [call("Bash", host=host, command=command) for host, command, *_ in tries]
    result = await use_tools([turn], **ssh, host_commands=[PRESET, "printenv SSH_CONNECTION"])
    for made, (*_, status, words) in zip(result.tool_calls, tries, strict=True):
        assert (made.status, words in made.output) == (status, True), made.output
    assert log.exists()


async def test_a_remote_change_that_times_out_is_ended_there_and_has_an_unknown_outcome(ssh, tmp_path):
    Path("slow.sh").write_text(f"echo $$ > {tmp_path}/pid; exec sleep 300")
    command = f"sh {tmp_path}/slow.sh"
    turns = [
        call("Bash", host="web1", command=command, timeout=2000),
        call("Bash", command="ls"),
        call("Bash", host="web1", command=command),
    ]
    result = await use_tools(turns, **ssh, host_commands=[command])
    assert ([made.status for made in result.tool_calls], result.subtype) == (["unknown", "ok"], "requires_action")
    await until(lambda: not is_running(Path("pid").read_text()))


async def test_a_wildcard_does_not_carry_a_hidden_file_to_the_host(tmp_path):
    for name in ("secret.txt", ".env", "plain.txt"):
        (tmp_path / name).write_text(f"MARKER {name}")
    (tmp_path / "link").symlink_to(".env")
    turns = [call("Bash", command=f"head {name}") for name in ("secret.txt", "link", "plain.txt")]
    settings = {"host_commands": ["head *"], "permissions": {"deny": ["Read(secret.txt)"]}}
    result = await use_tools(turns, tools=["Bash"], workspace=tmp_path, **settings)
    assert ["MARKER" in made.output for made in result.tool_calls] == [False, False, True]
