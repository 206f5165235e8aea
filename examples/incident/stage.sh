#!/bin/sh
# Builds a customer's site with three faults, serves it with nginx on loopback, and runs a command with $SITE set.
# Usage: stage.sh COMMAND...
set -eu
PATH=$PATH:/usr/sbin
for program in nginx openssl; do
    command -v $program >/dev/null || { echo "This example needs $program." >&2; exit 2; }
done
export HTTP_PORT="${HTTP_PORT:-8480}" HTTPS_PORT="${HTTPS_PORT:-8443}"
SITE=$(mktemp -d)
export SITE
trap 'nginx -p "$SITE" -c nginx.conf -e stderr -s stop 2>/dev/null; rm -rf "$SITE"' EXIT
trap 'exit 130' INT TERM
(
    cd "$SITE"
    chmod 755 .
    mkdir logs certs uploads run
    echo "DB_PASSWORD=only-an-example" > .env

    # The app has died, so nothing listens on its socket.
    cat > logs/app.log <<LOG
$(date '+%F %T') INFO deploy 2027.01.02: log level set to DEBUG
$(date '+%F %T') CRITICAL cannot start: ModuleNotFoundError: No module named 'psycopg'
LOG
    # A debug log that nothing rotates.
    yes "DEBUG sql: SELECT * FROM products WHERE id = 17" | head -c 45000000 > logs/debug.log
    head -c 1500000 /dev/zero > uploads/banner.jpg
    # A certificate with three days left, whose renewal fails on the rule for hidden files below.
    openssl req -x509 -newkey rsa:2048 -nodes -days 3 -subj /CN=shop.example \
        -keyout certs/shop.key -out certs/shop.pem 2>/dev/null
    echo "$(date '+%F %T') renewal failed: GET /.well-known/acme-challenge/x1 answered 403" > logs/renewal.log

    cat > nginx.conf <<CONF
pid run/nginx.pid;
error_log logs/error.log;
events {}
http {
    access_log logs/access.log;
    client_body_temp_path run; proxy_temp_path run; fastcgi_temp_path run; uwsgi_temp_path run; scgi_temp_path run;
    server {
        listen 127.0.0.1:$HTTP_PORT;
        listen 127.0.0.1:$HTTPS_PORT ssl;
        ssl_certificate certs/shop.pem;
        ssl_certificate_key certs/shop.key;
        location ~ /\\. { deny all; }
        location / { proxy_pass http://unix:$SITE/run/app.sock; }
    }
}
CONF
    nginx -p "$SITE" -c nginx.conf -e stderr
)
"$@"
