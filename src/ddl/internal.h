/*
 * internal.h
 *	  What the files of src/ddl offer to each other.
 *
 * A "whole" is a table, view, sequence, type, function or schema together with
 * its parts: indexes, constraints, defaults, triggers, policies, the sequences of
 * identity columns, row and array types.  A whole is "shared" if every node has
 * it.  Tables that hold rows are shared by their access method; other objects
 * become shared when a shared object "needs" them, or as share.c decides.
 */
#ifndef TIPPY_DDL_INTERNAL_H
#define TIPPY_DDL_INTERNAL_H

#include "catalog/objectaddress.h"
#include "catalog/pg_depend.h"
#include "executor/spi.h"
#include "tcop/utility.h"
#include "utils/hsearch.h"

#include "cluster/cluster.h"
#include "common/scope.h"
#include "repl/shared.h"

/* objects.c; lists of objects hold pointers to ObjectAddress */

extern ObjectAddress *tippy_object(Oid classid, Oid objid);
extern List *tippy_objects_add(List *objects, const ObjectAddress *object);
extern HTAB *tippy_object_set(void);
extern bool tippy_object_set_add(HTAB *set, const ObjectAddress *object);

extern bool tippy_object_exists(const ObjectAddress *object);
extern Oid tippy_object_owner(const ObjectAddress *object);
extern char *tippy_object_identity(const ObjectAddress *object);
extern List *tippy_dependencies(const ObjectAddress *object);
extern List *tippy_dependents(const ObjectAddress *object);
extern bool tippy_is_part(const FormData_pg_depend *dependency);
extern ObjectAddress *tippy_whole_of(Oid classid, Oid objid);
extern char *tippy_qualified_name(Oid relid);
extern bool tippy_is_view(const ObjectAddress *object);
extern bool tippy_is_leftover(Oid relid);

extern bool tippy_object_is_shared(const ObjectAddress *whole);
extern ObjectAddress *tippy_shared_whole(Oid classid, Oid objid);
extern List *tippy_table_objects(void);
extern List *tippy_tables_using(List *objects);

/* sql.c */

extern void tippy_set_local(const char *name, const char *value);
extern void tippy_sql_begin(TippyRoleScope *scope, Oid role);
extern List *tippy_sql_rows(const char *query, Oid oid, const char *string);
extern List *tippy_sql_oids(const char *query, Oid oid, const char *string);
extern PlannedStmt *tippy_sql_parse(const char *sql);
extern void tippy_sql_run(const char *sql);

/* classify.c */

typedef enum TippyDdlKind
{
	TIPPY_DDL_LOCAL,	   /* names nothing that is shared */
	TIPPY_DDL_MAINTENANCE, /* touches shared objects, but is meant for this node alone */
	TIPPY_DDL_OFFER,	   /* makes an object of this node's, which may then be shared */
	TIPPY_DDL_EXTENSION,   /* creates or updates an extension */
	TIPPY_DDL_CONCURRENT,  /* creates or drops an index of a shared table beside its writers */
	TIPPY_DDL_CREATE,	   /* creates a shared table, or turns one of this node's into one */
	TIPPY_DDL_CHANGE,	   /* changes or drops shared objects */
	TIPPY_DDL_REFRESH,	   /* refills a shared materialized view */
	TIPPY_DDL_LOCK		   /* keeps writers out of shared tables */
} TippyDdlKind;

typedef struct TippyTableLock
{
	Oid relid;
	LOCKMODE mode;
} TippyTableLock;

typedef struct TippyDdl
{
	TippyDdlKind kind;
	List *targets;	   /* the shared wholes that the statement names */
	List *positions;   /* which entries of its list of names those are */
	LOCKMODE lockmode; /* for the tables that use the targets; may be NoLock */
	bool nowait;
	List *tables;	 /* OIDs of those tables, unless it is NoLock */
	List *locks;	 /* TippyTableLocks: those tables, and others that PostgreSQL will lock */
	List *adopted;	 /* wholes that are to be shared before the statement runs */
	List *leftovers; /* OIDs of the invalid indexes that it drops */

	/* Set by tippy_ddl_lock(). */
	TippyNodeSet peers; /* the other primaries */
	int64 version;		/* of the schema before the statement */
} TippyDdl;

extern void tippy_ddl_classify(Node *statement, TippyDdl *ddl);

/* names.c */
extern ObjectAddress *tippy_shared_relation(const RangeVar *name);
extern ObjectAddress *tippy_shared_object(ObjectType type, Node *name);
extern List *tippy_shared_in_schema(ObjectType type, const char *name);
extern bool tippy_names_tippy(const char *method);
extern bool tippy_may_create(RangeVar *name, bool if_not_exists);

/* targets.c */
extern bool tippy_owns(const ObjectAddress *object);
extern void tippy_check_owner(const ObjectAddress *whole);
extern void tippy_add_target(TippyDdl *ddl, const ObjectAddress *whole, LOCKMODE mode);
extern void tippy_add_own_target(TippyDdl *ddl, const ObjectAddress *whole, LOCKMODE mode);
extern void tippy_add_permitted_target(TippyDdl *ddl, const ObjectAddress *table, LOCKMODE mode, AclMode privileges);

/* grants.c */
extern void tippy_classify_grant(TippyDdl *ddl, GrantStmt *statement);
extern void tippy_classify_default_privileges(TippyDdl *ddl, AlterDefaultPrivilegesStmt *statement);
extern void tippy_classify_owned(TippyDdl *ddl, List *roles, bool only_owned);

/* tables.c */

extern void tippy_classify_create_table(TippyDdl *ddl, CreateStmt *statement);
extern void tippy_classify_alter_table(TippyDdl *ddl, AlterTableStmt *statement);
extern void tippy_add_table_lock(TippyDdl *ddl, Oid relid, LOCKMODE mode);
extern void tippy_lock_under_view(TippyDdl *ddl, Oid view, LOCKMODE mode);
extern void tippy_plan_locks(TippyDdl *ddl, Node *statement);

/* narrow.c */

extern void tippy_ddl_narrow(Node *statement, List *positions);

/* fence.c */

extern void tippy_fence_init(void);
extern TippyNodeId tippy_lock_keeper(TippyNodeSet primaries);
extern void tippy_lock_schema(LOCKMODE mode);
extern void tippy_ddl_lock(Node *statement, TippyDdl *ddl);
extern void tippy_note_fenced(Oid relid, LOCKMODE mode);
extern void tippy_ddl_start_request(StringInfo request, const TippyDdl *ddl);
extern int tippy_ddl_accept_request(StringInfo request);

/* guard.c */

typedef enum TippyWatchMode
{
	TIPPY_WATCH_REFUSE,	 /* touching a shared object is an error */
	TIPPY_WATCH_COLLECT, /* every node is going to do the same */
	TIPPY_WATCH_IGNORE
} TippyWatchMode;

/* What a statement did to shared objects. */
typedef struct TippyEffects
{
	List *touched;	 /* the wholes that it created or changed, and that remain */
	List *created;	 /* the new ones among them, and new sequences and partitioned tables */
	List *local;	 /* the wholes of this node's alone that it created or changed */
	List *dropped;	 /* identities of the wholes that it dropped */
	List *indexes;	 /* OIDs of the unique indexes that it created */
	List *rewritten; /* OIDs of the tables whose rows it wrote anew */
} TippyEffects;

/* The arguments of ProcessUtility(). */
typedef struct TippyUtility
{
	PlannedStmt *statement;
	const char *text;
	bool read_only_tree;
	ProcessUtilityContext context;
	ParamListInfo params;
	QueryEnvironment *environment;
	DestReceiver *dest;
	QueryCompletion *completion;
} TippyUtility;

extern void tippy_guard_init(ProcessUtility_hook_type hook);
extern const char *tippy_statement_text(const TippyUtility *utility);
extern void tippy_run_utility(const TippyUtility *utility);
extern void tippy_run_watched(const TippyUtility *utility, TippyWatchMode mode, TippyEffects *effects);
extern void tippy_drop_unwatched(List *objects);

/* limits.c */

extern void tippy_refuse(const char *feature, const char *cure) __attribute__((noreturn));
extern void tippy_refuse_mixed_family(void) __attribute__((noreturn));
extern void tippy_stay_logged(void);
extern void tippy_check_table(Oid relid);
extern bool tippy_table_has_rows(Relation rel);

/* unique.c */

extern void tippy_unique_index_init(void);
extern void tippy_check_new_index(Oid index, TippyNodeSet peers);

/* script.c */

/* The describe_ functions in SQL know these by their numbers. */
typedef enum TippyScriptPhase
{
	TIPPY_SCRIPT_CREATE = 1, /* the object itself */
	TIPPY_SCRIPT_PARTS,		 /* what may refer to objects that come later */
	TIPPY_SCRIPT_KEYS,		 /* foreign keys and constraint triggers, which involve other tables */
	TIPPY_SCRIPT_LINKS,		 /* to parents, which adopt the parts and keys that match theirs */
	TIPPY_SCRIPT_LATE_PARTS, /* partitioned indexes that some partitions lack, and rules */
	TIPPY_SCRIPT_TRIMMINGS,	 /* privileges and comments */
	TIPPY_SCRIPT_PLACEMENT	 /* what a node's maintenance commands may change */
} TippyScriptPhase;

typedef struct TippyStep
{
	TippyScriptPhase phase;
	const char *sql;
} TippyStep;

/* How to make one whole on another node. */
typedef struct TippyRecipe
{
	ObjectAddress object; /* its OID is local, and invalid until it is found or made */
	const char *identity;
	const char *description;
	const char *owner;
	bool owner_links; /* may the owner make its keys and links? */
	List *schemas;	  /* names of those that the steps mention, its own first */
	List *steps;
} TippyRecipe;

typedef enum TippyReaderHas
{
	TIPPY_HAS_NOTHING,
	TIPPY_HAS_OTHER_SHARED, /* all shared objects but the wholes in question */
	TIPPY_HAS_ALL_SHARED
} TippyReaderHas;

extern TippyRecipe *tippy_recipe(const ObjectAddress *whole);
extern char *tippy_recipe_text(const TippyRecipe *recipe);
extern bool tippy_texts_agree(const char *text, const char *other);
extern char *tippy_first_difference(const char *text, const char *other);
extern void tippy_script_register(List *script);
extern void tippy_script_put(StringInfo out, List *script);
extern List *tippy_script_get(StringInfo in);

/* needs.c */

extern List *tippy_script_for(List *wholes, TippyReaderHas has);
extern bool tippy_can_share(ObjectAddress *whole);
extern bool tippy_needs_shared_relation(ObjectAddress *whole);

/* replay.c */

extern void tippy_script_replay(List *script, bool joining);

/* defaults.c */

extern void tippy_defaults_put(StringInfo out, Oid relid, int old_columns);
extern List *tippy_defaults_pin(StringInfo in, Node *statement);
extern void tippy_defaults_restore(List *statements);

/* share.c */

extern void tippy_share_init(void);
extern void tippy_follow_keys(List *script, List *wholes, Node *statement);
extern void tippy_send_script(List *script, const TippyDdl *ddl);
extern void tippy_share(List *wholes, const TippyDdl *ddl);
extern void tippy_run_and_offer(const TippyUtility *utility);

/* matview.c */

extern void tippy_matview_init(void);
extern bool tippy_is_heap_matview(const ObjectAddress *object);
extern void tippy_matview_fill(List *script);
extern void tippy_matview_take_batch(StringInfo batch);
extern void tippy_refresh_everywhere(const TippyUtility *utility, const TippyDdl *ddl);

/* discard.c */

extern List *tippy_discard_schema(List *shared);
extern void tippy_restore_own(List *statements);

/* extension.c */

extern void tippy_extension_init(void);
extern void tippy_run_extension_script(const TippyUtility *utility);

/* concurrent.c */

extern void tippy_concurrent_init(void);
extern void tippy_run_concurrently(const TippyUtility *utility);
extern bool tippy_serve_concurrently(const TippyUtility *utility);

/* leftover.c */

extern void tippy_leftover_init(void);
extern void tippy_sweep_leftovers(const TippyDdl *ddl);
extern void tippy_discard_leftovers(const TippyDdl *ddl);
extern void tippy_refuse_rebuild(const RangeVar *name);

/* create.c, convert.c, change.c and join.c */

extern void tippy_convert(const TippyUtility *utility, const TippyDdl *ddl);
extern void tippy_create_everywhere(const TippyUtility *utility, const TippyDdl *ddl);
extern void tippy_change_init(void);
extern void tippy_change_everywhere(const TippyUtility *utility, const TippyDdl *ddl);
extern void tippy_join_init(void);

#endif /* TIPPY_DDL_INTERNAL_H */
