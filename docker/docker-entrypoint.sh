#!/bin/bash
# Make the data directory if there is none, then run the command.  README.md lists the variables.
set -Eeo pipefail

# It lies in the data directory until every init script has succeeded.
unfinished=$PGDATA/init-unfinished

fail() {
	echo "error: $*" >&2
	exit 1
}

# Export the variable $1: its own value, the first line of the file that $1_FILE names, or else $2.
take_variable() {
	local name=$1 file=$1_FILE value=${!1}

	if [[ -n ${!file} ]]; then
		[[ -z $value ]] || fail "set $name or $file, not both"
		value=$(sed 's/^\xef\xbb\xbf//; s/\r$//; q' "${!file}")
	fi
	export "$name=${value:-$2}"
	unset "$file"
}

# Init scripts may call this, as in the official image.
docker_process_sql() {
	PGHOST='' PGHOSTADDR='' psql --no-psqlrc --no-password --set=ON_ERROR_STOP=1 \
		--username="$POSTGRES_USER" --dbname="$POSTGRES_DB" "$@"
}

run_initdb() (
	# initdb insists that its user has a name, which one given by --user may lack.
	if ! whoami &>/dev/null; then
		export LD_PRELOAD=libnss_wrapper.so NSS_WRAPPER_PASSWD=/var/run/postgresql/passwd NSS_WRAPPER_GROUP=/etc/group
		echo "postgres:x:$EUID:$(id -g)::$PGDATA:/bin/false" >$NSS_WRAPPER_PASSWD
	fi
	local -a options
	eval "options=($POSTGRES_INITDB_ARGS)"
	initdb --username="$POSTGRES_USER" ${POSTGRES_PASSWORD:+--pwfile=/dev/fd/3} \
		${POSTGRES_INITDB_WALDIR:+"--waldir=$POSTGRES_INITDB_WALDIR"} "${options[@]}" 3< <(printenv POSTGRES_PASSWORD)
)

run_init_scripts() {
	local script

	for script in /docker-entrypoint-initdb.d/*; do
		# shellcheck source=/dev/null
		case $script in
		*.sh) if [[ -x $script ]]; then "$script"; else source "$script"; fi ;;
		*.sql) docker_process_sql --file="$script" ;;
		*.sql.gz) gzip -dc "$script" | docker_process_sql ;;
		*.sql.xz) xz -dc "$script" | docker_process_sql ;;
		*.sql.zst) zstd -dc "$script" | docker_process_sql ;;
		*) [[ ! -e $script ]] || echo "ignoring $script" ;;
		esac
	done
}

# The arguments are the server's.
initialize() {
	[[ -n $POSTGRES_PASSWORD || $POSTGRES_HOST_AUTH_METHOD == trust ]] ||
		fail "there is no default password: set POSTGRES_PASSWORD or POSTGRES_PASSWORD_FILE"
	run_initdb
	touch "$unfinished"
	echo "host all all all ${POSTGRES_HOST_AUTH_METHOD:-scram-sha-256}" >>"$PGDATA/pg_hba.conf"

	# No peer could reach this server, so it runs alone, and joins its cluster when it starts for good.
	PGUSER=$POSTGRES_USER pg_ctl start --options="$(printf '%q ' "$@" -c listen_addresses= -c tippy.etcd= -p "${PGPORT:-5432}")"
	trap 'pg_ctl stop' EXIT
	docker_process_sql --quiet --dbname=postgres <<-'SQL'
		\getenv database POSTGRES_DB
		\getenv password TIPPY_PEER_PASSWORD
		SELECT format('CREATE ROLE tippy_peer LOGIN PASSWORD %L', nullif(:'password', '')) \gexec
		SELECT format('CREATE DATABASE %I', :'database') WHERE :'database' NOT IN (SELECT datname FROM pg_database) \gexec
	SQL
	docker_process_sql --command='CREATE EXTENSION tippy'
	run_init_scripts
	trap - EXIT
	pg_ctl stop
	rm "$unfinished"
	sync "$PGDATA"
}

[[ $1 != -* ]] || set -- postgres "$@"
[[ $1 == postgres && ! $2 =~ ^(-\?|--help|-V|--version|--describe-config)$ ]] || exec "$@"

take_variable POSTGRES_USER postgres
take_variable POSTGRES_DB "$POSTGRES_USER"
take_variable POSTGRES_PASSWORD
take_variable POSTGRES_INITDB_ARGS
take_variable TIPPY_PEER_PASSWORD

if ((EUID == 0)); then
	directories=("$PGDATA" ${POSTGRES_INITDB_WALDIR:+"$POSTGRES_INITDB_WALDIR"})
	mkdir -p "${directories[@]}"
	find "${directories[@]}" ! -user postgres -exec chown --no-dereference postgres: {} +
	exec gosu postgres "$0" "$@"
fi

[[ ! -e $unfinished ]] || fail "the first start failed, and left $PGDATA half made: empty it, and start again"
[[ -s $PGDATA/PG_VERSION ]] || initialize "${@:2}"

(umask 077 && printenv TIPPY_PEER_PASSWORD | sed 's/[\\:]/\\&/g; s/^/*:*:*:tippy_peer:/' >/var/run/postgresql/tippy.pass)
unset "${!POSTGRES_@}" TIPPY_PEER_PASSWORD
exec "$@"
