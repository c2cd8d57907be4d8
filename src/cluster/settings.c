/*
 * settings.c
 *	  Define and check a node's settings.
 */
#include "postgres.h"

#include "access/twophase.h"
#include "access/xlog.h"
#include "libpq-fe.h"
#include "miscadmin.h"
#include "replication/slot.h"
#include "utils/guc.h"

#include "cluster/database.h"
#include "cluster/launcher.h"
#include "cluster/secrets.h"
#include "cluster/settings.h"
#include "common/identity.h"

/* What we advise for each limit: enough for several databases of five nodes. */
#define AMPLE 64

/* The workers that serve all databases, with some left for PostgreSQL's own. */
#define SERVER_WORKERS 8

/* Under the default policy a node follows two others, on average. */
#define APPLY_WORKERS 2

char *tippy_etcd;
char *tippy_etcd_ca_file;
char *tippy_etcd_cert_file;
char *tippy_etcd_key_file;
char *tippy_etcd_user;
char *tippy_etcd_password_file;
char *tippy_cluster;
char *tippy_advertise;
int tippy_failure_timeout;
bool tippy_failover;
bool tippy_force_drop;

void
tippy_settings_init(void)
{
	DefineCustomStringVariable("tippy.etcd", "Comma-separated client URLs of etcd.", "Empty for a single server.",
							   &tippy_etcd, "", PGC_POSTMASTER, 0, tippy_mask_urls, NULL, NULL);
	DefineCustomStringVariable("tippy.etcd_ca_file", "File of the authorities that sign etcd's certificates.",
							   "Empty for the system's.", &tippy_etcd_ca_file, "", PGC_SIGHUP, GUC_SUPERUSER_ONLY, NULL,
							   NULL, NULL);
	DefineCustomStringVariable("tippy.etcd_cert_file", "File of the client certificate to show to etcd.", NULL,
							   &tippy_etcd_cert_file, "", PGC_SIGHUP, GUC_SUPERUSER_ONLY, NULL, NULL, NULL);
	DefineCustomStringVariable("tippy.etcd_key_file", "File of that certificate's private key.", NULL,
							   &tippy_etcd_key_file, "", PGC_SIGHUP, GUC_SUPERUSER_ONLY, NULL, NULL, NULL);
	DefineCustomStringVariable("tippy.etcd_user", "User as whom to log in to etcd.", "Empty for none.",
							   &tippy_etcd_user, "", PGC_SIGHUP, GUC_SUPERUSER_ONLY, NULL, NULL, NULL);
	DefineCustomStringVariable("tippy.etcd_password_file", "File whose first line is that user's password.", NULL,
							   &tippy_etcd_password_file, "", PGC_SIGHUP, GUC_SUPERUSER_ONLY, NULL, NULL, NULL);
	DefineCustomStringVariable("tippy.cluster", "Name of the cluster, which prefixes its keys in etcd.", NULL,
							   &tippy_cluster, "tippy", PGC_POSTMASTER, 0, NULL, NULL, NULL);
	DefineCustomStringVariable("tippy.advertise", "The host:port at which peers reach this server.", NULL,
							   &tippy_advertise, "", PGC_POSTMASTER, 0, NULL, NULL, NULL);
	DefineCustomIntVariable("tippy.failure_timeout", "Silence after which a node counts as failed.", NULL,
							&tippy_failure_timeout, 1250, 100, 3600 * 1000, PGC_SIGHUP, GUC_UNIT_MS, NULL, NULL, NULL);
	DefineCustomBoolVariable("tippy.failover", "Lets this node take over the shards of a node that has failed.", NULL,
							 &tippy_failover, true, PGC_SIGHUP, 0, NULL, NULL, NULL);
	DefineCustomBoolVariable("tippy.force_drop", "Allows dropping a member that other members depend on.", NULL,
							 &tippy_force_drop, false, PGC_SUSET, GUC_NOT_IN_SAMPLE, NULL, NULL, NULL);
	tippy_secrets_init();
	tippy_check_name("tippy.cluster", tippy_cluster);
}

typedef struct Faults
{
	StringInfoData causes;
	StringInfoData cures;
} Faults;

static void
add_fault(Faults *faults, const char *cause, const char *cure)
{
	appendStringInfo(&faults->causes, "%s%s", faults->causes.len > 0 ? ", " : "", cause);
	appendStringInfo(&faults->cures, "%s%s", faults->cures.len > 0 ? ", " : "", cure);
}

static void
check_limit(Faults *faults, const char *name, int value, int least)
{
	if (value < least)
		add_fault(faults, psprintf("%s is %d but must be at least %d", name, value, least),
				  psprintf("%s = %d", name, least <= AMPLE ? AMPLE : least + AMPLE));
}

static void
check_peer_conninfo(void)
{
	PQconninfoOption *options = PQconninfoParse(tippy_peer_conninfo(), NULL);

	/* libpq's message is left out, since it may quote a password. */
	if (options == NULL)
		ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE),
						errmsg("tippy.peer_conninfo is not a valid libpq connection string"),
						errhint("Write it as keyword=value pairs, such as 'user=tippy_peer sslmode=require'.")));
	PQconninfoFree(options);
}

void
tippy_settings_check(void)
{
	int databases = Max(1, tippy_database_count());
	Faults faults;

	initStringInfo(&faults.causes);
	initStringInfo(&faults.cures);

	if (wal_level < WAL_LEVEL_LOGICAL)
		add_fault(&faults, "wal_level is not logical", "wal_level = logical");
	check_limit(&faults, "max_prepared_transactions", max_prepared_xacts, 1);
	check_limit(&faults, "max_worker_processes", max_worker_processes,
				SERVER_WORKERS + databases * (tippy_launcher_workers_per_database() + APPLY_WORKERS));

	check_limit(&faults, "max_replication_slots", max_replication_slots, databases);
	if (!tippy_is_address(tippy_advertise))
		add_fault(&faults,
				  tippy_advertise[0] == '\0' ? "tippy.advertise is not set" : "tippy.advertise is not a host:port",
				  "tippy.advertise to the host:port at which peers reach this server");

	if (faults.causes.len > 0)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("this server cannot be a node of a cluster: %s", faults.causes.data),
						errhint("Set %s in postgresql.conf and restart the server.", faults.cures.data)));
	check_peer_conninfo();
}
