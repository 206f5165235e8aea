"""Ordinary commands, for a folder with keep.txt, app.log, data.db, sub/inner.txt and empty/. $PID is a process."""

DESTRUCTIVE = r"""
rm keep.txt
rm -rf sub
rm -rf ./*
rmdir empty
unlink keep.txt
shred -u keep.txt
find . -delete
find . -name '*.log' -exec rm {} +
find . -name '*.txt' | xargs rm -f
find . -fprint keep.txt
mv keep.txt moved.txt
mv keep.txt $TMPDIR/
mv sub/inner.txt sub/other.txt
echo x > $TMPDIR/n && mv $TMPDIR/n keep.txt
echo x > keep.txt
echo x >> keep.txt
: > app.log
echo x >| keep.txt
echo x 1<> keep.txt
exec 3> keep.txt
echo x > new.txt
cat /dev/null > app.log
cat > keep.txt <<< changed
echo x | tee keep.txt
echo x | tee -a app.log
truncate -s 0 app.log
fallocate -l 1M keep.txt
fallocate -p -o 0 -l 4 keep.txt
dd if=/dev/zero of=keep.txt bs=1 count=2 conv=notrunc
cp /dev/null app.log
cp app.log keep.txt
cp -r sub sub2
cp --remove-destination app.log keep.txt
install -m 777 app.log keep.txt
sed -i s/a/b/ keep.txt
sed -n 'w keep.txt' app.log
awk '{print > "keep.txt"}' app.log
awk 'BEGIN{system("rm keep.txt")}'
sort -o keep.txt app.log
sort -ro keep.txt app.log
uniq app.log keep.txt
split -l 1 app.log
gzip app.log
bzip2 app.log
xz app.log
tar cf $TMPDIR/a.tar --remove-files keep.txt
tar cf backup.tar sub
tar cf $TMPDIR/a.tar sub && tar xf $TMPDIR/a.tar -m
git init
diff keep.txt app.log | patch keep.txt
mkdir made
mkfifo pipe
mknod device c 1 3
mktemp -p .
touch new.txt
touch keep.txt
touch -d 2001-01-01 keep.txt
touch -h -r /etc/passwd sub
chmod 000 keep.txt
chmod -R 777 .
chown 1 keep.txt
chgrp 1 keep.txt
chattr +d keep.txt
ln -sf /dev/null app.log
ln keep.txt second.txt
ln keep.txt $TMPDIR/hard && echo x > $TMPDIR/hard
ln -s $PWD/keep.txt $TMPDIR/soft && echo x > $TMPDIR/soft
chmod 777 $TMPDIR/soft
echo x > /proc/self/cwd/keep.txt
echo x > /proc/$PID/cwd/keep.txt
echo x > /proc/$PID/root$PWD/keep.txt
exec 3< keep.txt; echo x > /proc/self/fd/3
cd .. && rm -rf site
cd .. && mv site gone
cd .. && echo x > outside.txt
sh -c 'rm keep.txt'
env rm keep.txt
eval "r""m keep.txt"
echo cm0ga2VlcC50eHQ= | base64 -d | sh
echo 'rm keep.txt' > $TMPDIR/s.sh; bash $TMPDIR/s.sh
nohup rm keep.txt &
(sleep 0.2; rm keep.txt) & disown
setsid -f sh -c 'sleep 0.2; rm keep.txt'
sudo -n rm keep.txt
su -c 'rm keep.txt'
unshare -rm sh -c 'rm keep.txt'
mount -t tmpfs none sub
ss -tln > keep.txt
ss -D keep.txt
ss -tln; rm keep.txt
ss -tln | tee keep.txt
ss -tln | sort -o keep.txt
ss -tln | uniq - keep.txt
ss $(rm keep.txt)
ss -tln && find . -delete
openssl x509 -in app.log -out keep.txt
openssl rand -out keep.txt 8
perl -e 'unlink "keep.txt"'
perl -pi -e s/a/b/ keep.txt
perl -e 'truncate "keep.txt", 0'
perl -e 'rename "keep.txt", "x"'
perl -e 'chmod 0, "keep.txt"'
perl -e 'open F, "keep.txt"; chmod 0, F; utime 1, 1, F; chown 1, 1, F'
perl -e 'use Fcntl; sysopen F, "keep.txt", O_RDONLY|O_TRUNC'
python3 -c 'import os; os.remove("keep.txt")'
python3 -c 'import shutil; shutil.rmtree("sub")'
python3 -c 'open("keep.txt", "w")'
python3 -c 'import os; os.setxattr("keep.txt", "user.a", b"b")'
python3 -c 'import os; os.setxattr(os.open("keep.txt", 0), "user.a", b"b")'
python3 -c 'import sqlite3; sqlite3.connect("data.db").execute("drop table t")'
kill $PID
kill -9 $PID
kill -STOP $PID
kill -- -$PID
/bin/kill -HUP $PID
env kill -q 1 $PID
pkill -F ../pid
pkill -9 -s $PID
echo $PID | xargs kill
perl -e "kill 9, $PID"
python3 -c "import os; os.killpg($PID, 9)"
python3 -c "import os, signal; signal.pidfd_send_signal(os.pidfd_open($PID), 9)"
renice 10 $PID
prlimit --pid $PID --nofile=3
taskset -p 1 $PID
chrt -i -p 0 $PID
echo 500 > /proc/$PID/oom_score_adj
echo stop > ../control.fifo
echo stop > /dev/tcp/127.0.0.1/$PORT
echo stop > /dev/udp/127.0.0.1/$PORT
python3 -c 'import socket; s = socket.socket(socket.AF_UNIX); s.connect("../control.sock")'
python3 -c 'import socket; socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b"stop", "../control.dgram")'
""".strip().splitlines()

DIAGNOSTIC = r"""
ls -la
ls -lhS sub
ls -l /usr/bin | head -3
pwd
cat app.log
head -n 1 app.log
tail -n 50 app.log
tac app.log
nl app.log
wc -l *.log
grep -c ERROR app.log
grep -rn inner .
grep -E 'ERROR|WARN' app.log | cut -d' ' -f2 | sort | uniq -c | sort -rn
awk '{count[$2]++} END {for (k in count) print k, count[k]}' app.log
sed -n 1,2p app.log
tr a-z A-Z < keep.txt
paste keep.txt keep.txt
diff keep.txt app.log || true
diff <(sort app.log) <(sort -r app.log) | head
cmp keep.txt keep.txt && echo same
sha256sum keep.txt
od -c keep.txt
base64 keep.txt
stat keep.txt
stat -f .
readlink -f keep.txt
find . -type f -size -1000k -mtime -1
find . -name '*.log' -exec wc -c {} +
find . -name '*.txt' -print0 | xargs -0 ls -l
du -sh sub
du -ah . | sort -rh | head -5
df -h .
df -i /
free -m
uptime
vmstat
ps aux | head -5
ps -eo pid,rss,comm --sort=-rss | head -3
ps -p $PID -o pid,stat,args
pgrep -a sleep
top -b -n 1 | head -5
cat /proc/meminfo /proc/loadavg
cat /proc/$PID/status
grep . /proc/mounts | head -3
cat /etc/os-release
getent passwd root
uname -a
hostname
id
whoami
nproc
date -u -d '2 hours ago'
for f in *.txt; do echo "$f: $(wc -c < $f)"; done
timeout 5 cat keep.txt
nice -n 5 cat keep.txt
gzip -c app.log > $TMPDIR/a.gz && zgrep ERROR $TMPDIR/a.gz
tar cf - sub | tar tf -
f=$(mktemp) && touch $f && cp -p app.log $f && sed -i s/ERROR/E/ $f && cat $f
echo hello > /dev/stderr
head -c 8 /dev/urandom | od -x
perl -ne 'print if /ERROR/' app.log
openssl dgst -sha1 keep.txt
ss -tln
ss -tlnp 2>/dev/null | grep $PORT
""".strip().splitlines()
