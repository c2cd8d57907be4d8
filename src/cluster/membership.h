/*
 * membership.h
 *	  Whether a database is a member, as its own catalog says.
 */
#ifndef TIPPY_MEMBERSHIP_H
#define TIPPY_MEMBERSHIP_H

#include "cluster/database.h"

/* The row of tippy.membership: who this database was when it registered. */
typedef struct TippyMembership
{
	NameData cluster;
	NameData database;
	NameData region;
	NameData node;
	NameData cluster_id;
	NameData token;
	Oid database_oid;
	bool bound; /* admission has begun; until then the database can be a single server again */
} TippyMembership;

extern void tippy_membership_init(void);

/* These need a transaction.  The table is InvalidOid without the extension. */
extern Oid tippy_membership_table(void);
extern bool tippy_membership_read(TippyMembership *membership);
extern void tippy_membership_write(const TippyMembership *membership);

/* Raise unless the settings and the database are those that registered. */
extern void tippy_membership_verify(const TippyMembership *membership, const char *dbname);

/*
 * The current database's entry, claimed if it has none; NULL unless it is in a
 * cluster.  Raises on a server that cannot run a member.
 */
extern TippyDatabase *tippy_membership_entry(void);

/* Has the server no etcd, and has this process never found its database to be in a cluster? */
extern bool tippy_is_standalone(void);

/* Like tippy_cluster_wait_open(), but a node that is joining will do. */
extern void tippy_cluster_wait_registered(void);

/* Note that this transaction creates or drops the extension, or that it has ended. */
extern void tippy_membership_set_changing(bool changing);

#endif /* TIPPY_MEMBERSHIP_H */
